"""Each way to install gives a working package, in a clean environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
# Only the installed package may be found, and the example must compile.
CLEAN = {
    name: value
    for name, value in os.environ.items()
    if name not in ("PYTHONPATH", "TINYGRAD_SEQ_COMPILE") and not name.startswith("GIT_")
}


def run(*command, cwd, succeeds=True):
    done = subprocess.run(command, cwd=cwd, env=CLEAN, capture_output=True, encoding="utf-8")
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done


def first_example():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.search(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)[1]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What to give pip for each kind of install, all made from the files as they are now."""
    place = tmp_path_factory.mktemp("sources")
    clone = place / "clone"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *words, cwd=clone)
    run(sys.executable, "-m", "build", "--outdir", place, clone, cwd=place)
    (wheel,), (sdist,) = place.glob("*.whl"), place.glob("*.tar.gz")
    repository = clone.as_uri().replace("file://", "git+file://localhost")  # older pips need a host
    urls = {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": repository}
    return urls | {"package": clone / "tinygrad_seq"}


@pytest.fixture
def python(tmp_path):
    """The interpreter of an empty environment, which is removed after the test."""
    builder, place = venv.EnvBuilder(symlinks=os.name != "nt"), tmp_path / "environment"
    builder.create(place)
    yield builder.ensure_directories(place).env_exec_cmd
    shutil.rmtree(place)


def install(python, requirement, cwd):
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", requirement, cwd=cwd)


def files_under(directory):
    paths = [each for each in directory.rglob("*") if "__pycache__" not in each.parts]
    return {each.relative_to(directory) for each in paths if each.is_file()}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_runs_the_first_example(kind, sources, python, tmp_path):
    install(python, f"tinygrad_seq[viz] @ {sources[kind]}", tmp_path)
    where = run(python, "-c", "import tinygrad_seq; print(tinygrad_seq.__file__)", cwd=tmp_path)
    package = Path(where.stdout.strip()).parent
    assert package.resolve().is_relative_to(tmp_path.resolve())
    assert files_under(package) == files_under(sources["package"])

    (tmp_path / "first.py").write_text(first_example(), encoding="utf-8")
    run(python, "-W", "error::UserWarning", "first.py", cwd=tmp_path)
    page = (tmp_path / "graph.html").read_text(encoding="utf-8")
    assets = [each for each in (package / "viz" / "page").iterdir() if each.suffix != ".html"]
    assert {each.suffix for each in assets} == {".js", ".css"}
    for asset in assets:
        assert asset.read_text(encoding="utf-8").strip() in page, asset.name


def test_without_extras_it_trains_and_says_what_to_install(sources, python, tmp_path):
    install(python, f"tinygrad_seq @ {sources['wheel']}", tmp_path)
    start = (
        "import numpy as np, tinygrad_seq as ts; from tinygrad_seq import interop, nn, viz\n"
        "layer, xs = nn.GRU(2, 3), np.ones((4, 1, 2)); loss = layer(xs, compile=True)[0].sum()\n"
    )
    run(python, "-c", start + "loss.backward(); ts.save('m', model=layer)", cwd=tmp_path)
    for call, command in [
        ("viz.draw(loss)", 'pip install ".[viz]"'),
        ("interop.to_torch(layer)", "pip install torch"),
        ("interop.to_onnx(layer, xs, 'm.onnx')", "pip install onnx"),
    ]:
        failed = run(python, "-c", start + call, cwd=tmp_path, succeeds=False)
        assert command in failed.stderr.splitlines()[-1]
