from torch import tensor

from imwm_agents.models.retrieval import DemonstrationBank


def test_retrieve_chunks_uses_cosine_of_start_and_goal():
    bank = DemonstrationBank(3, 1, (1, 1))
    # For the query (1, 1), the first is nearest by distance, the second by dot product and the third by cosine.
    starts = tensor([[1.0], [50.0], [5.0]])
    goals = tensor([[0.5], [1.0], [5.5]])
    bank.set_entries(starts, goals, tensor([10.0, 20.0, 30.0]).view(3, 1, 1))
    assert bank.retrieve_chunks(tensor([[1.0], [1.0]]), tensor([[1.0], [0.0]])).flatten().tolist() == [30, 20]
