"""Packs the product, its libraries, a model and a built skill for a machine that has only torch."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..gguf_export import model_folder
from ..overhead.calls import built_skill
from ..overhead.model import BASE

ROOT = Path(__file__).parents[2]
# The machine's own torch fits its driver, and brings the one Triton that fits it.
ON_THE_MACHINE = {"torch", "triton"}
FOR_THE_BENCHMARKS = ["gguf", "matplotlib"]
NEWEST_GLIBC = 35


def pinned(wanted: Iterable[str]) -> list[str]:
    """These requirements and all that they need but torch, in the versions installed here."""
    waiting = [Requirement(text) for text in wanted]
    seen: set[tuple[str, str]] = set()
    for requirement in waiting:
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if name not in ON_THE_MACHINE and (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, metadata.requires(name) or ())
                waiting += (n for n in needs if not n.marker or n.marker.evaluate({"extra": extra}))
    names = {name for name, _ in seen} - {"pharia-local"}
    return [f"{name}=={metadata.version(name)}" for name in sorted(names)]


def install(site: Path, python: str, machine: str) -> None:
    """The product as it is here, and wheels for that machine."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    pip += ["--target", str(site)]
    subprocess.run([*pip, str(ROOT)], check=True)
    [product] = site.glob("pharia_local-*.dist-info")
    needs = map(Requirement, metadata.Distribution.at(product).requires or ())
    wanted = [str(n) for n in needs if not n.marker or n.marker.evaluate({"extra": "host"})]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, NEWEST_GLIBC + 1))]
    # pip would take 3.11 for 3.11.0, which some packages refuse.
    target = [f"--python-version={python}.99", *(f"--platform={tag}_{machine}" for tag in tags)]
    wheels = pinned([*wanted, *FOR_THE_BENCHMARKS])
    subprocess.run([*pip, "--upgrade", "--only-binary=:all:", *target, *wheels], check=True)


def copy_model(model: str, hub: Path) -> None:
    """As the hub's cache has it, so that it is found by its id."""
    snapshot, cached = model_folder(model), hub / f"models--{model.replace('/', '--')}"
    shutil.copytree(snapshot, cached / "snapshots" / snapshot.name, dirs_exist_ok=True)
    (cached / "refs").mkdir(exist_ok=True)
    (cached / "refs" / "main").write_text(snapshot.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the version on the GPU machine")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    parser.add_argument("--model", default=BASE, help="the hub id of the model to check and time")
    parser.add_argument("--out", type=Path, default=ROOT / "dist" / "gpu-bundle.tar")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch)
        install(bundle / "site", options.python, options.machine)
        for model in {BASE, options.model}:
            copy_model(model, bundle / "hub")
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "benchmarks", bundle / "benchmarks", ignore=skipped)
        shutil.copyfile(built_skill(), bundle / "extract.wasm")
        shutil.copy(Path(__file__).with_name("run.sh"), bundle)
        (bundle / "python-version").write_text(options.python)
        (bundle / "model").write_text(options.model)
        options.out.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(options.out, "w") as archive:
            archive.add(bundle, "gpu-bundle")
    print(f"Wrote {options.out} ({options.out.stat().st_size / 1e6:,.0f} MB). On the GPU machine:")
    print(f"  tar xf {options.out.name} && gpu-bundle/run.sh")


if __name__ == "__main__":
    main()
