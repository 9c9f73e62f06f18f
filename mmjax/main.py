"""The command line. JAX is imported only once the flags are known to be good."""

import argparse
import io
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import mmjax
from mmjax import processes
from mmjax.errors import UserError
from mmjax.experiment.config.loading import config_name, load_config, override
from mmjax.experiment.report.table import as_text
from mmjax.experiment.workdir import REPORT, stored_config
from mmjax.storage.compilations import keeping_compilations
from mmjax.storage.paths import as_path

_HOW_TO_USE = "Load it with: mmjax.DiffusersScheduler.from_pretrained({!r})"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments and arguments[0].startswith("--") and arguments[0] != "--help":
        arguments.insert(0, "run")
    keys = {word.partition("=")[0] for word in arguments if word.startswith("--config.")}
    flags = _parser(keys).parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mmjax").setLevel(logging.INFO)
    # orbax logs a traceback for each failure that it also raises.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    cluster = [vars(flags).pop(name) for name in ("coordinator", "processes", "process_id")]
    if not (vars(flags).pop("distributed") or any(value is not None for value in cluster)):
        # Not with several processes, whose hosts' caches would differ.
        with keeping_compilations():
            return _exit_status(partial(flags.command, flags))
    try:
        status = _exit_status(partial(_with_others, flags, cluster))
    except Exception:
        traceback.print_exc()
        status = 1
    if status:
        # An orderly exit would wait minutes for processes that are themselves waiting for this one.
        sys.stderr.flush()
        os._exit(status)
    return status


def _exit_status(command: Callable[[], None]) -> int:
    def terminate(number: int, frame: object) -> None:
        raise KeyboardInterrupt(number)

    before = signal.signal(signal.SIGTERM, terminate)
    try:
        command()
    except (UserError, OSError) as error:
        print(f"mmjax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print("mmjax: interrupted. The same command resumes a run.", file=sys.stderr)
        return 128 + next(iter(stop.args), signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _with_others(flags: argparse.Namespace, cluster: list[Any]) -> None:
    processes.join(*cluster)
    if not processes.leads():
        logging.getLogger("mmjax").setLevel(logging.ERROR)
    with redirect_stdout(sys.stdout if processes.leads() else io.StringIO()):
        flags.command(flags)


def _run(flags: argparse.Namespace) -> None:
    if not (flags.config or flags.workdir):
        raise UserError("Give --config, such as --config=digits, or the --workdir of a run.")
    workdir = as_path(flags.workdir or Path("runs", config_name(flags.config)))
    config = load_config(flags.config) if flags.config else stored_config(workdir)
    for name, text in vars(flags).items():
        if name.startswith("config."):
            override(config, name.removeprefix("config."), text)
    from mmjax.experiment.pretrained import missing_flow, runs_code

    # A stored config may be a stranger's, so code that only it names is never run.
    named_by_user = flags.config or flags.flow or "config.flow.pretrained" in vars(flags)
    if not named_by_user and runs_code(config):
        raise missing_flow(config.flow.pretrained)
    print(as_text(mmjax.run(config, workdir, flow=flags.flow or None)))
    print(f"Report: {workdir / REPORT}")


def _generate(flags: argparse.Namespace) -> None:
    if typed := vars(flags).pop("observation"):
        if not all("=" in each for each in typed):
            raise UserError("Write each value of --observation as COLUMN=VALUE.")
        flags.given = dict(each.split("=", 1) for each in typed)
    print(f"Wrote {mmjax.generate(**_options(flags)):,} samples to {flags.out}")


def _invert(flags: argparse.Namespace) -> None:
    print(json.dumps(mmjax.invert_data(**_options(flags)), indent=2))


def _share(flags: argparse.Namespace) -> None:
    mmjax.share(**_options(flags))
    print(f"Wrote {flags.out}. Draw from it with: mmjax generate --workdir={flags.out} --out=FILE")


def _improve(flags: argparse.Namespace) -> None:
    from mmjax.experiment.exporting import improve_pipeline

    sampler = improve_pipeline(**_options(flags))
    print(
        f"{sampler.spec.solver_name} with {len(sampler.corrections)} corrections is in {flags.out}."
    )
    print(_HOW_TO_USE.format(flags.out))


def _export(flags: argparse.Namespace) -> None:
    from mmjax.experiment.exporting import export_run

    export_run(**_options(flags))
    print(f"Wrote {flags.out}. {_HOW_TO_USE.format(flags.out)}")


def _compare(flags: argparse.Namespace) -> None:
    print(json.dumps(mmjax.compare(**_options(flags)), indent=2))


def _options(flags: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(flags).items() if name != "command"}


def _parser(config_flags: set[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mmjax",
        description="Marginal Matching: better samples from a frozen flow.",
        epilog="run is the default command, as in: mmjax --config=digits --config.seed=1",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="fit a flow and its correctors, or a sliced flow, and report; resumes",
        epilog="Override any setting with --config.KEY=VALUE, as in --config.flow.train_steps=500.",
        allow_abbrev=False,
    )
    run.set_defaults(command=_run)
    run.add_argument(
        "--config",
        help="a config file or a packaged name, with :smoke to shrink it (default: the workdir's)",
    )
    run.add_argument("--workdir", help="default: runs/<config name>")
    for flag in sorted(config_flags):
        run.add_argument(flag, dest=flag.removeprefix("--"), help=argparse.SUPPRESS)

    generate = commands.add_parser("generate", help="draw samples from a finished run")
    generate.set_defaults(command=_generate)
    generate.add_argument("--workdir", required=True)
    generate.add_argument("--out", required=True, help=".npz, .csv, or a folder for PNGs")
    generate.add_argument("--count", type=int, help="default: 1000, or all of --images")
    generate.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    generate.add_argument("--row", help="a name in results.json (default: the one the run chose)")
    generate.add_argument("--batch-size", type=int, help="default: the run's")
    generate.add_argument("--label", help="the class, for a run that knows classes")
    generate.add_argument("--images", help="a data source, for a sliced flow that inpaints")
    generate.add_argument("--source", help="a data source to start from, for a flow from data")
    conditions = generate.add_mutually_exclusive_group()
    conditions.add_argument("--given", help="a table of values of the run's condition columns")
    conditions.add_argument(
        "--observation", nargs="+", metavar="COLUMN=VALUE", help="or one value for each of them"
    )
    generate.add_argument("--overwrite", action="store_true", help="replace an existing file")

    invert = commands.add_parser("invert", help="find examples' noise and their likelihood")
    invert.set_defaults(command=_invert)
    invert.add_argument("data", help="a data source")
    invert.add_argument("--workdir", required=True)
    invert.add_argument("--out", required=True, help="a .npz file")
    invert.add_argument("--split", help="its train, validation or test split (default: all)")
    invert.add_argument("--solver", default="dopri5", help="default: %(default)s")
    invert.add_argument(
        "--steps", type=int, default=20, help="of a fixed-step solver (default: 20)"
    )
    invert.add_argument("--trace", help="exact or hutchinson, to add log-likelihoods")
    invert.add_argument("--batch-size", type=int, help="default: the run's")
    invert.add_argument("--overwrite", action="store_true", help="replace an existing file")

    improve = commands.add_parser(
        "improve", help="fit a few-step scheduler to a diffusers pipeline"
    )
    improve.set_defaults(command=_improve)
    improve.add_argument("model", help="the pipeline's folder, or its name on the Hugging Face hub")
    improve.add_argument("--budget", type=float, required=True, help="network evaluations a sample")
    improve.add_argument("--out", required=True, help="a folder for the scheduler")
    improve.add_argument("--data", help="real images (default: the model's own many-step samples)")
    improve.add_argument("--prompt", nargs="+", help="one or more, for a text-to-image model")
    improve.add_argument("--negative-prompt", help="for all the prompts")
    improve.add_argument("--guidance-scale", type=float, help="default: the pipeline's")
    for side in ("height", "width"):
        improve.add_argument(f"--{side}", type=int, help="in pixels (default: the pipeline's)")
    improve.add_argument(
        "--dtype", choices=["float32", "float16", "bfloat16"], default="float32", help="the model's"
    )
    improve.add_argument("--count", type=int, help="the samples to fit to (default: by the model)")
    improve.add_argument("--batch-size", type=int, help="the most samples that are solved at once")
    improve.add_argument("--features", choices=["pixels"], help="in place of DINOv2's features")
    improve.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    improve.add_argument("--workdir", help="a folder in which it resumes after a kill")

    export = commands.add_parser("export", help="write a run's sampler as a diffusers scheduler")
    export.set_defaults(command=_export)
    export.add_argument("--workdir", required=True)
    export.add_argument("--out", required=True, help="a folder for the scheduler")
    export.add_argument("--row", help="a name in results.json (default: the one the run chose)")

    for command in (run, generate, invert, export):
        command.add_argument(
            "--flow", help="MODULE:FUNCTION, or a pipeline's name, for a workdir that used it"
        )

    share = commands.add_parser("share", help="copy what sampling needs, without your data")
    share.set_defaults(command=_share)
    share.add_argument("--workdir", required=True)
    share.add_argument("--out", required=True, help="a new folder")
    share.add_argument(
        "--with-data", action="store_true", help="add the points that a flow from data starts from"
    )

    compare = commands.add_parser("compare", help="print the metrics between two data sources")
    compare.set_defaults(command=_compare)
    compare.add_argument("samples", help="a data source, such as a file that generate wrote")
    compare.add_argument("reference", help="another; its training part, if its makers split it")
    compare.add_argument(
        "--features", default="pixels", help="pixels (default), inception, dinov2 or classifier"
    )
    compare.add_argument("--weights", default="", help="Inception's file, or a DINOv2 model")
    compare.add_argument("--split", help="the reference's train, validation or test split")
    compare.add_argument("--image-size", type=int, help="crop and resize folders' images to this")
    compare.add_argument("--crop", type=int, help="first take this central square of the reference")
    compare.add_argument(
        "--id-columns", nargs="+", default=(), help="the reference's, to leave out"
    )
    compare.add_argument("--category-columns", nargs="+", default=(), help="as in a run's data")
    compare.add_argument(
        "--pixel-range", nargs=2, type=float, default=(), help="both sides' black and white"
    )
    for name in ("images", "channels", "sheet", "header", "decimal"):
        compare.add_argument(f"--{name}", default="", help=f"as the setting data.{name}")

    for command in (run, generate, invert, improve, export, share, compare):
        cluster = command.add_argument_group("several processes")
        cluster.add_argument(
            "--distributed", action="store_true", help="join a Slurm, MPI or Cloud TPU cluster"
        )
        cluster.add_argument("--coordinator", help="or join these: the first one's HOST:PORT,")
        cluster.add_argument("--processes", type=int, help="their number,")
        cluster.add_argument("--process-id", type=int, help="and this one's index, from 0")
    return parser


if __name__ == "__main__":
    sys.exit(main())
