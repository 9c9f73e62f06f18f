"""Compiles a config's training steps for 8 devices, and estimates their memory and hours.

    python benchmarks/scale.py cifar_score imagenet64_score [--microbatch=N] [--no-remat]

With no accelerators, it compiles for virtual CPU devices, in float32. Nothing is run.
"""

import argparse
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from tabulate import tabulate

import mmjax
from mmjax.correctors.score import score_loss
from mmjax.devices import on_each, split_over
from mmjax.experiment.flow import build_trainer, flow_loss
from mmjax.nets import build_network, convolution
from mmjax.sampling.cost import count_flops
from mmjax.training.step import Trainer

SHAPES = {"cifar10": (32, 32, 3), "tfds:imagenet_resized/64x64": (64, 64, 3)}
# The throughput that one accelerator is assumed to sustain.
TERAFLOPS = 100


def placed(tree: object, sharding: jax.sharding.Sharding) -> object:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def estimate(trainer: Trainer, example: tuple[np.ndarray, ...]) -> list[float]:
    """Returns millions of weights, the examples and the GB per device, and the training hours."""
    state = placed(trainer.abstract_state(), on_each(jax.devices()))
    batch = tuple(
        np.broadcast_to(array, (trainer.microbatch_size, *array.shape)) for array in example
    )
    arguments = state.weights, 1, 0, placed(batch, split_over(jax.devices()))
    sums = jax.eval_shape(partial(trainer.add_gradient, None), *arguments)
    sums = placed(sums, on_each(jax.devices()))
    update = Trainer.update.lower(trainer, state, 1, sums).compile().memory_analysis()
    # An accelerator schedules its work to save memory, and a CPU does so only when asked.
    save_memory = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    lowered = Trainer.add_gradient.lower(trainer, sums, *arguments)
    gradient = lowered.compile(save_memory).memory_analysis()
    memory = update.argument_size_in_bytes + gradient.temp_size_in_bytes

    def forward(t: jax.Array, x: jax.Array) -> jax.Array:
        weights = jax.tree.map(lambda a: jax.numpy.zeros(a.shape), state.weights)
        return replace(trainer.network, remat=False).apply(weights, t, x)

    # A gradient takes twice the FLOPs of the forward pass, and rematerialisation one more pass.
    flops = (3 + trainer.network.remat) * count_flops(forward, example[-1].shape)
    examples = trainer.train_config.batch_size * trainer.train_config.train_steps
    hours = flops * examples / (TERAFLOPS * 1e12) / 3600
    weights = sum(leaf.size for leaf in jax.tree.leaves(state.weights))
    return [weights / 1e6, trainer.microbatch_size // jax.device_count(), memory / 1e9, hours]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+")
    parser.add_argument("--microbatch", type=int)
    parser.add_argument("--remat", action=argparse.BooleanOptionalAction)
    flags, table = parser.parse_args(), []
    jax.config.update("jax_num_cpu_devices", 8)
    # Winograd's method on a CPU keeps larger activations than an accelerator's convolution does.
    convolution.MIN_CHANNELS = np.inf
    for name in flags.configs:
        config = mmjax.load_config(name)
        image = np.zeros(SHAPES[config.data.source], np.float32)
        losses = {
            "flow": (flow_loss, (image, image)),
            "score": (partial(score_loss, sigma=config.score.sigma), (np.float32(0), image)),
        }
        for network, (loss, example) in losses.items():
            section = config[network]
            section.microbatch = flags.microbatch or section.microbatch
            section.net.remat = section.net.remat if flags.remat is None else flags.remat
            trainer = build_trainer(section, build_network(section.net), image.shape, loss, seed=0)
            table.append([name, network, *estimate(trainer, example)])
    headers = ["Config", "Network", "Weights (M)", "Microbatch", "GB per device", "Training hours"]
    print(tabulate(table, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
