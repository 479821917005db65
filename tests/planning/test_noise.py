import pytest
import torch
from scipy import stats
from torch import tensor
from torch.testing import assert_close

from imwm_agents.planning.noise import TABLE_SIZE, NoiseTable


def read_noise(offsets, iteration=0, arrivals=None, block_count=5, balance=0.0, sample_count=300):
    table = NoiseTable((sample_count, 5, 10), 2, balance, torch.device("cpu"))
    return table.read_noise(tensor(offsets), iteration, tensor(arrivals or [5] * len(offsets)), block_count)


def test_noise_is_standard_normal_and_new_in_every_iteration():
    noise = torch.cat([read_noise([TABLE_SIZE - 1], iteration) for iteration in range(30)]).flatten(1)
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert (noise.corrcoef() - torch.eye(30)).abs().max() < 0.05


@pytest.mark.parametrize("balance", [0.0, 0.85])
def test_noise_is_independent_of_batch(balance):
    batch_noise = read_noise([7, 123_456, 99], 3, [5, 2, 4], balance=balance)
    assert_close(batch_noise[1:2, :, :2], read_noise([123_456], 3, [2], block_count=2, balance=balance))
    assert not batch_noise[0].equal(batch_noise[2])


@pytest.mark.parametrize("arrival", [3, 5])
def test_balanced_noise_reduces_only_variance_of_sum(arrival):
    steps = read_noise([0], arrivals=[arrival], balance=0.9, sample_count=2000)[0, :, :arrival].reshape(2000, -1, 2)
    assert_close(steps.sum(dim=1).std(dim=0), torch.full((2,), 0.1 * (5 * arrival) ** 0.5), rtol=0.1, atol=0)
    assert steps.std() > 0.95


def test_noise_table_too_large_names_num_samples():
    with pytest.raises(ValueError, match="num_samples"):
        NoiseTable((100_000, 100, 1000), 2, 0.0, torch.device("cpu"))
