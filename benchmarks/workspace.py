"""The corpus and the peers, each set up on first use in a folder that git ignores."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.corpus import ALL, MODELS

ROOT = Path(__file__).resolve().parent.parent
AGAINST = "Other checkout"
_EXPORTERS = ("torch==2.13.0", "transformers", "onnxscript", "huggingface_hub")
_GENAI = ("onnxruntime-genai==0.18.0", "torch==2.13.0", "transformers==5.27.1", "onnx-ir")
_PEERS = ("onnxsim==0.8.1", "onnxslim==0.1.98", "onnxscript==0.7.2")


@dataclass(frozen=True)
class Workspace:
    """Where a benchmark finds its models and programs, and leaves its files."""

    folder: Path
    chosen: Sequence[str] = ()
    """The models that the command line names, if any."""
    against: Path | None = None
    """A folder with the packages of another checkout of graphkiln."""
    quick: bool = False

    @property
    def names(self) -> Sequence[str]:
        """The chosen models, or else the whole corpus."""
        return self.chosen or list(MODELS)

    def model(self, name: str) -> Path:
        """A corpus model, which is downloaded or exported if it is not there yet."""
        path = self.folder / "corpus" / f"{name}.onnx"
        if not path.exists():
            python = self.exporters() / "python"
            subprocess.run([python, ROOT / "benchmarks/corpus.py", path.parent, name], check=True)
        return path

    def samples(self, name: str) -> list[Path]:
        """A model's sample inputs. Latency is measured on the first."""
        model = self.model(name)
        return [model.with_suffix(f".{i}.npz") for i in range(len(ALL[name].feeds))]

    def exporters(self) -> Path:
        """The `bin` folder of an environment with PyTorch and Hugging Face's libraries."""
        return self._environment("exporters", _EXPORTERS)

    def loaders(self) -> Path:
        """The same with optimum, sentence-transformers and onnxruntime-genai."""
        subprocess.run(["make", "--silent", "loaders"], cwd=ROOT, check=True, stdout=sys.stderr)
        return ROOT / ".devices/loaders/bin"

    def genai_builder(self) -> Path:
        """The same for onnxruntime-genai's exporter, which needs a later transformers."""
        return self._environment("genai", _GENAI)

    def peers(self) -> Path:
        """The `bin` folder of an environment with the peers and our versions of onnx and ORT."""
        pinned = [*_PEERS, "onnxruntime", "matplotlib", "-c", ROOT / "constraints.txt"]
        # OpenVINO's only further dependency is its telemetry.
        return self._environment("peers", pinned, ["--no-deps", "openvino==2026.5.*"])

    def peer_packages(self) -> Path:
        """The folder that the peers are installed in."""
        return next(self.peers().parent.glob("lib/python*/site-packages"))

    def _environment(self, name: str, *installs: Sequence[str | Path]) -> Path:
        home = self.folder / name
        if not (home / "ready").exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            for requirements in installs:
                install = [home / "bin/python", "-m", "pip", "install", "--quiet", *requirements]
                subprocess.run(install, check=True, stdout=sys.stderr)
            (home / "ready").touch()
        return home / "bin"


def graphkiln_command(*arguments: object) -> list[str]:
    """The installed `graphkiln` command, as a user would run it."""
    return [os.fspath(Path(sys.executable).with_name("graphkiln")), *map(str, arguments)]
