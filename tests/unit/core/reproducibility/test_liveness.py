import ast
import textwrap

import pytest

from regrow.core.reproducibility import liveness


def at_mark(source):
    source = textwrap.dedent(source)
    [line] = [at for at, text in enumerate(source.splitlines(), 1) if "# here" in text]
    return ast.parse(source), line


def test_a_variable_is_live_if_the_loop_or_what_follows_reads_it_before_assigning_it():
    found = liveness.at_line(
        *at_mark("""
            best = 9
            for epoch in guard.loop(range(3)):
                total = 0
                for x, y in guard.loop(loader):  # here
                    logits = model(x)
                    total += criterion(logits, y) * epoch
                for x, y in validation:
                    logits = model(x)
                if total < best:
                    best = total
            print(patience)
        """)
    )
    assert {"total", "best", "patience"} <= found.live
    assert not {"x", "y", "logits", "epoch"} & found.live
    assert {"total", "best"} <= found.carried
    assert found.loop_line == 3


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("for a, b in zip(guard.loop(one), two): pass  # here", "zip is around guard.loop"),
        ("for a in itertools.islice(guard.loop(one), 9): pass  # here", "islice is around"),
        ("for a in guard.loop(range(guard.step, 9)): pass  # here", "skipped twice"),
        (
            "for _ in guard.loop(range(3)):\n"
            "    random.shuffle(rows)\n"
            "    for row in guard.loop(rows): pass  # here",
            "`rows` is shuffled in place",
        ),
        ("for a, b in guard.loop(zip(one, two)): zip(a, b)  # here", None),
        ("for at, a in enumerate(tqdm(guard.loop(one))): pass  # here", None),
        (
            "for _ in guard.loop(range(3)):\n"
            "    rows = list(range(9))\n"
            "    random.shuffle(rows)\n"
            "    for row in guard.loop(rows): pass  # here",
            None,
        ),
    ],
)
def test_a_loop_that_would_resume_in_the_wrong_place_is_named(source, why):
    found = liveness.why_unresumable(*at_mark(source))
    assert why in found if why else found is None
