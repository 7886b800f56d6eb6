"""The encoding that workers, agents and the governor use on their sockets."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from regrow.core.job import events as ev
from regrow.core.protocol import json_lines
from regrow.core.protocol import messages as msg


@given(st.lists(st.text()), st.integers(1, 50))
def test_messages_survive_any_text_and_any_size_of_read(texts, size):
    sent = [ev.Notice(reason=text) for text in texts]
    data, buffer = b"".join(map(json_lines.encode, sent)), json_lines.LineBuffer()
    lines = [line for at in range(0, len(data), size) for line in buffer.feed(data[at : at + size])]
    assert [json_lines.decode(ev.Notice, line) for line in lines] == sent
    assert list(json_lines.decode_all(msg.FROM_WORKER, io.BytesIO(data))) == sent


@pytest.mark.parametrize("line", [b"", b'{"kind": "notice", "rea', b'{"kind": "unknown"}\n'])
def test_a_missing_truncated_or_unknown_message_is_refused(line):
    with pytest.raises(ValidationError):
        json_lines.decode(msg.FROM_WORKER, line)
