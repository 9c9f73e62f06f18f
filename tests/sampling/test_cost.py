import jax
import jax.numpy as jnp
import pytest

from mmjax.sampling.cost import count_flops
from mmjax.sampling.presets import PRESETS


def test_a_matmul_counts_and_work_shared_by_the_batch_does_not():
    def field(t, x):
        return x @ (t * jnp.ones((8, 100)) @ jnp.ones((100, 8)))

    assert count_flops(field, (8,)) == 2 * 8 * 8


def test_a_scan_counts_each_pass():
    def field(t, x):
        return jax.lax.scan(lambda x, _: (x @ jnp.eye(8), None), x, length=5)[0]

    assert count_flops(field, (8,)) == 5 * 2 * 8 * 8


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_and_its_transpose_cost_the_same(stride):
    def convolve(t, x):
        layout = ("NHWC", "HWIO", "NHWC")
        kernel = jnp.ones((3, 3, 4, 6))
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", None, None, layout)

    def there_and_back(t, x):
        y, back = jax.vjp(lambda x: convolve(t, x), x)
        return back(y)[0]

    expected = 2 * (8 // stride) ** 2 * 6 * 3 * 3 * 4
    assert count_flops(convolve, (8, 8, 4)) == expected
    assert count_flops(there_and_back, (8, 8, 4)) == 2 * expected


def test_presets_correct_the_times_that_the_paper_reports():
    assert {
        name: sorted(preset.entries) for name, preset in PRESETS.items() if not preset.parallel
    } == {
        "cifar10_score_1": [10],
        "cifar10_score_3": [0, 5, 10],
        "cifar10_score_11": list(range(11)),
        "cifar10_classifier_1": [8],
        "cifar10_classifier_3": [8, 9, 10],
        "cifar10_classifier_5": [6, 7, 8, 9, 10],
        "cifar10_classifier_11": list(range(11)),
        "imagenet64_score_1": [5],
        "imagenet64_score_2": [0, 5],
        "imagenet64_score_6": list(range(6)),
    }


def test_parallel_presets_take_table_4s_times_and_the_values_in_order():
    entries = {name: preset.entries for name, preset in PRESETS.items() if preset.parallel}
    assert all(len(found) == int(name.split("_")[-1]) for name, found in entries.items())
    assert entries["cifar10_score_parallel_3"] == {0: (0.35, 0.03), 5: (0.45, 0.05), 9: (2, 0)}
    assert entries["cifar10_score_parallel_10"][4] == (0.35, 0.05)
    assert entries["cifar10_classifier_parallel_1"] == {7: (1, 0.05)}
    assert entries["cifar10_classifier_parallel_3"] == {7: (1, 0.05), 8: (0.4, 0), 9: (0.02, 0)}
