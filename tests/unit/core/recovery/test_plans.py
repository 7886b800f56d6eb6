from hypothesis import given
from hypothesis import strategies as st

from regrow.core.protocol import messages as msg
from regrow.core.recovery import generation_plan

ADDRESSES = [
    msg.SnapshotAddress(node=f"node-{n}", host=f"10.0.0.{n}", port=7000 + n) for n in range(6)
]


@given(st.lists(st.lists(st.sampled_from(ADDRESSES), min_size=1, unique=True)))
def test_a_node_that_hears_only_of_new_snapshot_addresses_knows_them_all(generations):
    told, known = [], []
    for addresses in generations:
        news = generation_plan.encode_new_addresses(told, addresses)
        assert len(news.splitlines()) == len({*enumerate(addresses)} - {*enumerate(told)})
        rendezvous = msg.RendezvousPlan.model_construct(nodes=len(addresses))
        plan = msg.GenerationPlan.model_construct(rendezvous=rendezvous)
        command = msg.Assign.model_construct(plan=plan, new_snapshot_addresses=news)
        told, known = addresses, generation_plan.apply_new_addresses(known, command)
        assert known == addresses
