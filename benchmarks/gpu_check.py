"""Builds, tests, sanitizes and benchmarks on a GPU with no network, and leaves one JSON report.

Each step has its own time limit, and a failed one does not stop the rest. `--rehearse` runs the
same steps on the CPU, at tiny sizes.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from benchmarks.report import summarise

ROOT = Path(__file__).resolve().parents[1]
_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_TOTAL_SECONDS = 460


class Step(NamedTuple):
    name: str
    seconds: int  # its share; time that earlier steps left over is added
    command: list[str]


def _steps(rehearse: bool, scratch: Path) -> list[Step]:
    workers = min(12, len(os.sched_getaffinity(0)))
    parallel = ["-n", str(workers)] if importlib.util.find_spec("xdist") else []
    kernel_tests = [f"tests/kernels/test_{name}.py" for name in ("contract", "layers", "gpu")]
    targets = "cpu-portable" if rehearse else "gpu"
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"

    def sanitized(tool: str, selection: str) -> Step:
        one_dtype = targets if rehearse else "bfloat16-gpu"
        tests = [*_PYTEST, *kernel_tests, "-k", f"{one_dtype} and ({selection})"]
        guard = [] if rehearse else [sanitizer, "--tool", tool, "--error-exitcode", "9"]
        return Step(tool, 35, [*guard, *tests])

    def benchmark(name: str, seconds: int, *selection: str) -> Step:
        size = ["--device", "cpu", "--size", "rehearsal"] if rehearse else ["--size", "short"]
        # It stops starting cases early enough to save those that it has.
        limit = [] if rehearse else ["--seconds", str(seconds - 20)]
        saving = ["--benchmark-json", str(scratch / f"{name}.timings")]
        return Step(name, seconds, [*_PYTEST, *selection, *size, *limit, *saving])

    build = ["setup.py", "-q", "build_ext", "--inplace", "--build-temp", str(scratch / "build")]
    method_tests = ["tests/masks/test_gpu_path.py", "-k", "reference" if rehearse else "whole"]
    require_gpu = "import torch; assert torch.cuda.is_available(); import advmask_kernels._cuda"
    return [
        Step("build", 80, [sys.executable, *build]),
        Step("info", 15, [sys.executable, "-m", "advmask", "info"]),
        *(
            []
            if rehearse
            else [Step("gpu-and-cuda-module", 10, [sys.executable, "-c", require_gpu])]
        ),
        Step("kernel-tests", 75, [*_PYTEST, *parallel, *kernel_tests, "-k", targets]),
        Step("method-tests", 40, [*_PYTEST, *parallel, *method_tests]),
        benchmark("attention", 55, "benchmarks/test_attention.py", "-k", "not compiled"),
        sanitized("memcheck", "bad_offsets or empty_samples or left_padding or open_heads"),
        sanitized("racecheck", "head_sizes and 64"),
        benchmark("encoder", 75, "benchmarks/test_encoder.py", "-k", "not onnxruntime"),
        benchmark("compiled-peers", 40, "benchmarks/test_attention.py", "-k", "compiled"),
    ]


def _test_results(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    tree = ElementTree.parse(path)
    suite = next(tree.iter("testsuite"))
    failures = {
        case.get("name"): (problem.get("message") or "")[:400]
        for case in tree.iter("testcase")
        for problem in (*case.iter("failure"), *case.iter("error"))
    }
    return {
        "tests": int(suite.attrib["tests"]),
        "skipped": int(suite.attrib["skipped"]),
        "failures": failures,
    }


def _run(step: Step, seconds: float, scratch: Path) -> dict[str, Any]:
    log, results = scratch / f"{step.name}.log", scratch / f"{step.name}.xml"
    paths = [str(ROOT / "kernels"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_ADDOPTS": f"--junitxml={results}",
        "HF_HUB_OFFLINE": "1",
    }
    if step.name == "memcheck":  # or a stray access would land inside torch's pool, unseen
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    start = time.monotonic()
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        except OSError as error:
            return {"status": f"could not start: {error}"}
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            process.send_signal(signal.SIGINT)  # pytest then reports what it has
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    summary = {"status": status, "seconds": round(time.monotonic() - start, 1)}
    with contextlib.suppress(ElementTree.ParseError):
        summary |= _test_results(results)
    # After a crash, Python's list of every loaded module would crowd out the traceback.
    printed = log.read_text(errors="replace").partition("Extension modules:")[0]
    return summary | {"output": printed[-1500 if status == "passed" else -8000 :]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "work" / "gpu-check.json")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="these share all of the time")
    args = parser.parse_args()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {"rehearsal": args.rehearse, "steps": {}}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        steps = _steps(args.rehearse, scratch)
        if unknown := set(args.only or ()) - {step.name for step in steps}:
            parser.error(f"no step {min(unknown)}; choose from {', '.join(s.name for s in steps)}")
        steps = [step for step in steps if not args.only or step.name in args.only]
        total = _TOTAL_SECONDS * (10 if args.rehearse else 1)  # for a machine with two slow cores
        stretch, deadline = total / sum(step.seconds for step in steps), time.monotonic()
        for step in steps:
            deadline += stretch * step.seconds
            result = report["steps"][step.name] = _run(step, deadline - time.monotonic(), scratch)
            print(f"{step.name}: {result['status']} ({result.get('seconds', 0)} s)", flush=True)
            with contextlib.suppress(json.JSONDecodeError, IndexError):  # none saved yet
                timings = [path for path in scratch.glob("*.timings") if path.stat().st_size]
                report["benchmarks"] = summarise(timings)
            args.output.write_text(json.dumps(report, indent=1) + "\n")
    print(f"The report is in {args.output}.")
    return int(any(step["status"] != "passed" for step in report["steps"].values()))


if __name__ == "__main__":
    sys.exit(main())
