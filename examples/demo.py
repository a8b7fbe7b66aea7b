"""Start a service, compile the digit classifier through it twice, and run the session."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import graphkiln


@contextlib.contextmanager
def service(data_dir: Path) -> Iterator[dict[str, str]]:
    """Run `graphkiln serve` on free ports, and yield its URLs by scheme."""
    command = [sys.executable, "-m", "graphkiln_cli", "serve", "--data-dir", str(data_dir)]
    command += ["--port", "0", "--grpc-port", "0"]
    # Settings meant for another service, such as its Redis, must not reach this one.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GRAPHKILN_")}
    log = data_dir.with_name("service.log")
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=environment, text=True
        ) as process,
    ):
        try:
            urls: dict[str, str] = {}
            for line in process.stdout or ():
                if found := re.search(r"(http|grpc)://\S+", line):
                    urls[found[1]] = found[0]
                if len(urls) == 2:
                    break
            else:
                sys.exit(f"the service did not start:\n{log.read_text()}")
            yield urls
        finally:
            process.terminate()


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory(prefix="graphkiln-demo-") as temporary:
        folder = Path(temporary)
        model = folder / "digits.onnx"
        subprocess.run([sys.executable, Path(__file__).with_name("digits.py"), model], check=True)

        with service(folder / "data") as urls:
            for scheme, url in urls.items():
                with graphkiln.Client(url) as client:
                    started = time.perf_counter()
                    report = client.compile(model, folder / scheme)
                    seconds = time.perf_counter() - started
                print(f"{url}: cache {report.compilation.cache} in {seconds * 1000:.0f} ms")

        images = np.random.default_rng(0).random((4, 1, 28, 28), dtype=np.float32)
        (log_probs,) = graphkiln.load_session(folder / "grpc").run(None, {"image": images})

    summary = report.summary
    print(f"verdict: {summary.verdict}, for {summary.target}")
    print(f"nodes:   {summary.nodes_before} -> {summary.nodes_after}")
    print(f"bytes:   {summary.bytes_before:,} -> {summary.bytes_after:,}")
    if (native := report.native) is not None:
        count = f"{len(native.kernels)} of graphkiln's own"
        print(f"kernels: {f'none, as {native.reason}' if native.reason else count}")
    print(f"session: image {images.shape} -> log_probs {log_probs.shape}")


if __name__ == "__main__":
    main()
