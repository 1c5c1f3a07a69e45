"""Runs clang-tidy for scripts/lint, on the sources that have changed since it last passed them.

Nearly all of clang-tidy's time goes to the libraries' headers, so sources with the same flags are
joined end to end and checked as one. A batch that does not compile is split.
"""

import argparse
import hashlib
import json
import re
import shlex
import subprocess
import sys
from bisect import bisect_right
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from tempfile import NamedTemporaryFile

INCLUDE = re.compile(r'^\s*#\s*include "(.+?)"', re.MULTILINE)
# Namespaces are not indented, so what they declare starts in the first column.
DECLARED = re.compile(
    r"^(?!namespace|template|using namespace|static_assert|[A-Z_]+\()(?=\w)"
    r".*?(?<![:\w])(?!__)(\w+)(?:\(| ?\{| =|\[| : | final|;)",
    re.MULTILINE,
)
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$.*?^\}  // namespace$", re.MULTILINE | re.DOTALL)
# Kernels compute offsets within a tile in 32 bits on purpose.
CUDA_CHECKS = "--checks=-bugprone-implicit-widening-of-multiplication-result"
PLAIN = ["-std=c++20", "-Isrc"]  # For a source that this configuration does not build.


@cache
def read(path: Path) -> str:
    return path.read_text()


def with_headers(path: Path) -> list[Path]:
    """The file, and every header of the project that it can reach."""
    files = [path]
    for file in files:
        for name in INCLUDE.findall(read(file)):
            headers = (folder / name for folder in (file.parent, Path("src"), Path("tests")))
            files += [header for header in headers if header.is_file() and header not in files]
    return files


def declared_names(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in DECLARED.findall(text)}


@dataclass
class Source:
    path: Path
    flags: list[str]
    digest: str  # Of all that its result depends on.
    private_names: set[str]
    visible_names: set[str]

    @classmethod
    def load(cls, path: Path, flags: list[str], settings: str) -> "Source":
        texts = [read(file) for file in with_headers(path)]
        inputs = repr([settings, path, flags, texts]).replace(str(Path.cwd()), "")
        private = declared_names(UNNAMED_NAMESPACE.findall(read(path)))
        digest = hashlib.sha256(inputs.encode()).hexdigest()
        return cls(path, flags, digest, private, declared_names(texts))

    def can_join(self, other: "Source") -> bool:
        """A source that defines macros stays alone, as they would reach those after it."""
        return (
            self.flags == other.flags
            and not any("\n#define " in read(source.path) for source in (self, other))
            and self.private_names.isdisjoint(other.visible_names)
            and other.private_names.isdisjoint(self.visible_names)
        )


def make_batches(sources: Iterable[Source]) -> list[list[Source]]:
    """The longest come first, so that the workers end together."""
    batches: list[list[Source]] = []
    for source in sources:
        for batch in batches:
            if all(map(source.can_join, batch)):
                batch.append(source)
                break
        else:
            batches.append([source])
    return sorted(batches, key=len, reverse=True)


def run_tidy(path: Path, flags: list[str]) -> tuple[bool, str]:
    checks = [CUDA_CHECKS] if path.suffix == ".cu" else []
    command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", *checks, str(path), "--"]
    result = subprocess.run(
        command + flags, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    return result.returncode == 0, result.stdout


def run_joined(batch: list[Source]) -> tuple[bool, str]:
    """Unlike included files, joined ones get the checks that look at the main file alone."""
    texts = [read(source.path) + "\n" for source in batch]
    starts = [0, *accumulate(text.count("\n") for text in texts)]
    folders = sorted({f"-iquote{source.path.parent.resolve()}" for source in batch})

    def original_place(match: re.Match[str]) -> str:
        index = bisect_right(starts, int(match[1]) - 1) - 1
        return f"{batch[index].path}:{int(match[1]) - starts[index]}"

    with NamedTemporaryFile("w", suffix=batch[0].path.suffix) as joined:
        joined.writelines(texts)
        joined.flush()
        clean, report = run_tidy(Path(joined.name), batch[0].flags + folders)
    return clean, re.sub(rf"{re.escape(joined.name)}:(\d+)", original_place, report)


def check(batch: list[Source], stamps: Path) -> bool:
    first = batch[0]
    clean, report = run_joined(batch) if len(batch) > 1 else run_tidy(first.path, first.flags)
    if len(batch) > 1 and "[clang-diagnostic-error]" in report:
        middle = len(batch) // 2
        return check(batch[:middle], stamps) & check(batch[middle:], stamps)
    if clean:
        for source in batch:
            (stamps / source.digest).touch()
    else:
        print(report, flush=True)
    return clean


def build_flags(database: Path) -> dict[Path, list[str]]:
    """Each command is `COMPILER FLAGS... -o OBJECT -c SOURCE`."""
    entries = json.loads(database.read_text())
    return {Path(entry["file"]).resolve(): shlex.split(entry["command"])[1:-4] for entry in entries}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", type=Path, required=True, help="compile_commands.json")
    parser.add_argument("--stamps", type=Path, required=True, help="where passes are recorded")
    parser.add_argument("--versions", required=True, help="names the tools and the libraries")
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("--flag", action="append", default=[], help="for every source")
    parser.add_argument("--cuda-flag", action="append", default=[], help="in place of nvcc's")
    parser.add_argument("paths", type=Path, nargs="+")
    args = parser.parse_args()

    built = build_flags(args.database)
    settings = args.versions + read(Path(".clang-tidy")) + read(Path(__file__))
    sources = []
    for path in sorted(args.paths):
        # Without nvcc, the build leaves out the sources that need the toolkit's headers.
        if path.resolve() in built or args.cuda_flag:
            flags = args.cuda_flag if path.suffix == ".cu" else built.get(path.resolve(), PLAIN)
            sources.append(Source.load(path, args.flag + flags, settings))
    args.stamps.mkdir(parents=True, exist_ok=True)
    batches = make_batches(s for s in sources if not (args.stamps / s.digest).exists())
    with ThreadPoolExecutor(args.jobs) as pool:
        return 0 if all(list(pool.map(lambda batch: check(batch, args.stamps), batches))) else 1


if __name__ == "__main__":
    sys.exit(main())
