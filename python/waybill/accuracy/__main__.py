"""Serves a checkpoint and checks its routing traces: against a saved baseline, under batching, and
against transformers. Exits with 1 if a check fails, and with 2 if the suite cannot run.
"""

import argparse
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from waybill import LocalStore, TraceError, overlap
from waybill.accuracy.rollouts import CHATS, Client, Rollouts, SuiteError, serving
from waybill.program import default_program

BASELINE_OVERLAP = 0.999  # FastDeploy's.
PROMPTS = (
    "Explain why the sky is blue, and why sunsets are red.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 210 km in 2.5 hours. How far does it go in 4 hours? Show the steps.",
    "请用三句话介绍长江。",
    "Tell a short story about a lighthouse keeper.",
    "Compare TCP with UDP for someone who writes games.",
)
NOT_ROUTING = (
    "Both sides ran the same experts, so what is left is not routing, and no trace can remove it. "
    "If the server quantizes, this is the error of that scheme: 4-bit weights can give 0.1. Check "
    "the server with a run in bf16; if that passes, raise --max-kl or choose a wider scheme. If "
    "bf16 fails too, the two sides have different weights, or one of them computes wrongly."
)

Check = tuple[bool, str]  # Whether it passed, and what it found.


def main(arguments: Sequence[str]) -> int:
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    options = _parser().parse_args(own)
    status = 0
    try:
        for passed, finding in _run(options, server_flags=arguments[len(own) + 1 :]):
            print(f"{'ok  ' if passed else 'FAIL'}  {finding}", flush=True)
            status = status if passed else 1
    except (SuiteError, TraceError, OSError, UnicodeError) as error:
        print(f"waybill.accuracy: error: {error}", file=sys.stderr)
        return 2
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="scripts/accuracy MODEL [OPTIONS] [-- SERVER FLAGS]",
        prog="waybill.accuracy",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint's folder or Hugging Face name")
    add("--baseline", type=Path, help="a folder of traces that the two chats must match")
    add("--save-baseline", type=Path, help="a new folder, for the two chats' traces")
    add("--prompts", type=Path, help="a user message on each line; the first two are the chats")
    add("--samples", type=_positive, default=12, help="rollouts at temperature 1")
    add("--max-tokens", type=_positive, default=1024, help="of each reply")
    add("--reference", default="", metavar="MODEL", help="what transformers loads, if not MODEL")
    add("--no-reference", action="store_true", help="leaves transformers out")
    add("--reference-dtype", choices=["bfloat16", "float32"], default="bfloat16", help="its type")
    add("--reference-device", default="cpu", help="where it runs, once the server has ended")
    add("--min-overlap", type=float, default=0.9, help="of its own choices, in every layer")
    add("--max-kl", type=float, default=0.05, help="to it, with the trace forced")
    add("--program", default=default_program(), help="the server")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _run(options: argparse.Namespace, server_flags: Sequence[str]) -> Iterator[Check]:
    # All that can be refused is refused before the model loads.
    if not options.no_reference and not (find_spec("torch") and find_spec("transformers")):
        raise SuiteError("install waybill's `torch` extra, or pass --no-reference")
    if shutil.which(options.program) is None:
        raise SuiteError(f"there is no program {options.program!r}; name it with --program")
    if options.save_baseline and options.save_baseline.exists():
        raise SuiteError(f"--save-baseline: {options.save_baseline} exists; name a new folder")
    for name in CHATS if options.baseline else ():
        LocalStore(options.baseline).record(name)
    lines = options.prompts.read_text("utf-8-sig").splitlines() if options.prompts else PROMPTS
    prompts = [line for line in lines if line.strip()]
    if not prompts:
        raise SuiteError(f"--prompts: {options.prompts} is empty")

    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "traces")
        with serving(options.program, [options.model, *server_flags], store) as url:
            rollouts = Client(url, store, options.max_tokens).collect(prompts, options.samples)
        if options.save_baseline:
            for name in CHATS:
                LocalStore(store).save(name, options.save_baseline)
    if options.baseline:
        yield from check_baseline(rollouts, LocalStore(options.baseline))
    yield check_batching(rollouts)
    if not options.no_reference:
        yield from _check_reference(rollouts, options)


def check_baseline(rollouts: Rollouts, baseline: LocalStore) -> Iterator[Check]:
    for name, rollout in rollouts.alone.items():
        expected, actual = baseline.read(name), rollout.trace
        if expected.shape != actual.shape:
            yield False, f"baseline: {name} has the shape {actual.shape}, not {expected.shape}"
        else:
            least = float(overlap(expected, actual).min())
            yield least >= BASELINE_OVERLAP, f"baseline: {name} overlaps by {least:.4f} at least"


def check_batching(rollouts: Rollouts) -> Check:
    same = [
        repeat.equals(rollouts.alone[name])
        for name, repeats in rollouts.batched.items()
        for repeat in repeats
    ]
    return all(same), f"batching: {sum(same)} of {len(same)} repeated chats have the same bits"


def _check_reference(rollouts: Rollouts, options: argparse.Namespace) -> Iterator[Check]:
    from waybill.accuracy import reference

    name = options.reference or options.model
    model = reference.load(name, options.reference_dtype, options.reference_device)
    judged = [*rollouts.alone.values(), *rollouts.sampled]
    free, forced = (reference.compare(model, judged, force=force) for force in (False, True))
    rows, outputs = sum(len(r.trace) for r in judged), sum(len(r.top_ids) for r in judged)
    yield (
        forced.least_overlap >= options.min_overlap,
        f"transformers: its own choices overlap by {forced.least_overlap:.4f} at least",
    )
    yield (
        forced.rerouted_cells == 0,
        f"replay: of {rows} tokens, {free.rerouted_tokens:.1%} take other experts without the "
        f"trace ({free.rerouted_cells:.1%} of decisions), and {forced.rerouted_tokens:.1%} with it",
    )
    close = forced.kl <= options.max_kl
    finding = (
        f"replay: over {outputs} output tokens, the KL is {free.kl:.2e} without the trace, and "
        f"{forced.kl:.2e} with it"
    )
    if not close and forced.rerouted_cells == 0:
        finding += "\n" + textwrap.indent(textwrap.fill(NOT_ROUTING, 94), " " * 6)
    yield close, finding


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
