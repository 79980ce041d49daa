"""Patches, builds and caches Horovod, which publishes no wheels and whose last release predates current torch."""

import hashlib
import os
import shutil
import sys
import sysconfig
import tarfile
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from ctr_models.common.progress import report_progress
from ctr_models.common.resources import get_core_count
from jobs.toolchain.environment import get_cache_directory, run_tool
from schemas.errors import UserError

_HOROVOD_VERSION = "0.28.1"
_SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

_BUILD_FLAGS = {
    "HOROVOD_WITH_PYTORCH": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_MPI": "1",
    "HOROVOD_WITHOUT_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
    "HOROVOD_WITHOUT_NVTX": "1",
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
}

# (file, old text, new text)
_PATCHES = (
    # torch's headers need C++20, and the bundled Gloo must match. Debug information only slows the build.
    # Both rely on transitive includes of <cstdint> and <string>, which GCC's headers no longer provide.
    (
        "CMakeLists.txt",
        "set(CMAKE_CXX_STANDARD 14)",
        "set(CMAKE_CXX_STANDARD 20)\n"
        'set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG -include cstdint -include string")',
    ),
    ("horovod/torch/CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"),
    # A CUDA build of torch must not make a CPU build of Horovod require the CUDA toolkit.
    (
        "cmake/Modules/FindPytorch.cmake",
        'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
        'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)\nif(NOT HAVE_CUDA)\n    set(Pytorch_CUDA FALSE)\nendif()',
    ),
    # A member that an unused template assigns to, which GCC now checks.
    ("third_party/flatbuffers/include/flatbuffers/stl_emulation.h", "const size_type count_;", "size_type count_;"),
    # Python no longer has distutils.
    (
        "horovod/torch/CMakeLists.txt",
        "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
        "import sysconfig; print(sysconfig.get_path('include'))",
    ),
    # These are needed to run Horovod, not to build it.
    ("setup.py", "setup_requires=require_list if is_build_action() else [],", ""),
)


@dataclass(frozen=True)
class HorovodBuild:
    """The inputs that determine whether a wheel is compatible with an environment."""

    python: str
    torch: str
    flags: dict[str, str]

    @classmethod
    def from_environment(cls, nccl: bool) -> HorovodBuild:
        flags = dict(_BUILD_FLAGS)
        if nccl:
            prefixes = ("HOROVOD_CUDA_", "HOROVOD_NCCL_", "HOROVOD_BUILD_")
            flags |= {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_NCCL_LINK": "SHARED"}
            flags |= {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
        return cls(sysconfig.get_config_var("SOABI"), metadata.version("torch"), flags)

    @property
    def nccl(self) -> bool:
        return "HOROVOD_GPU_OPERATIONS" in self.flags

    @property
    def label(self) -> str:
        """The name of the cache directory, and the local segment of the wheel's version."""
        build_inputs = repr((_HOROVOD_VERSION, self.python, self.torch, sorted(self.flags.items()), _PATCHES))
        return f"{'nccl' if self.nccl else 'gloo'}.h{hashlib.sha256(build_inputs.encode()).hexdigest()[:12]}"

    @property
    def version(self) -> str:
        return f"{_HOROVOD_VERSION}+{self.label}"


def install_horovod(nccl: bool = False) -> str:
    """Install Horovod in the running environment, building it if no wheel is cached. Return its version."""
    build = HorovodBuild.from_environment(nccl)
    if build.version not in {distribution.version for distribution in metadata.distributions(name="horovod")}:
        wheel = get_or_build_wheel(build)
        with report_progress("Installing Horovod"):
            _run_pip(["install", wheel], "Horovod's wheel could not be installed.")
    return build.version


def get_or_build_wheel(build: HorovodBuild) -> Path:
    directory = get_cache_directory("horovod") / build.label
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        if not any(directory.glob("*.whl")):
            _check_toolchain(build)
            with tempfile.TemporaryDirectory(dir=directory) as build_directory:
                wheel = _compile_wheel(build, Path(build_directory))
                wheel.rename(directory / wheel.name)
        return next(directory.glob("*.whl"))


def has_compiler() -> bool:
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return bool(shutil.which(os.environ.get("CXX", "c++")) and shutil.which("make") and headers.exists())


def _check_toolchain(build: HorovodBuild) -> None:
    if not has_compiler():
        raise UserError(
            "Building Horovod needs a C++ compiler, make and Python's headers. "
            "Install them: sudo apt-get install g++ make python3-dev"
        )
    toolkit = Path(build.flags.get("HOROVOD_CUDA_HOME", "/usr/local/cuda"))
    if build.nccl and not (shutil.which("nvcc") or (toolkit / "bin/nvcc").exists()):
        raise UserError("--nccl needs the CUDA toolkit and NCCL. Put nvcc on PATH, or set HOROVOD_CUDA_HOME.")


def _compile_wheel(build: HorovodBuild, directory: Path) -> Path:
    failure_message = "Horovod's source and CMake could not be fetched. Check the network and pip's index settings."
    with report_progress("Fetching Horovod's source"):
        _run_pip(
            ["download", "--no-deps", "--no-binary=horovod", "--dest", directory, f"horovod=={_HOROVOD_VERSION}"],
            failure_message,
        )
        _run_pip(["install", "--target", directory / "tools", "cmake>=3.28,<5"], failure_message)
        source = extract_patched_source(directory / f"horovod-{_HOROVOD_VERSION}.tar.gz", directory)
    variables = {
        **build.flags,
        "HOROVOD_LOCAL_VERSION": build.label,
        "HOROVOD_CMAKE": str(directory / "tools/cmake/data/bin/cmake"),
        "MAKEFLAGS": f"-j{min(8, get_core_count())}",
    }
    with report_progress("Compiling Horovod (a few minutes, once)"):
        options = ["--no-deps", "--no-build-isolation", "--no-cache-dir"]
        _run_pip(["wheel", *options, "--wheel-dir", directory, source], "Horovod did not compile.", variables)
    return next(directory.glob("*.whl"))


def extract_patched_source(archive: Path, directory: Path) -> Path:
    if hashlib.sha256(archive.read_bytes()).hexdigest() != _SOURCE_SHA256:
        raise UserError(f"{archive.name} from the package index is not the published file. Check pip's index settings.")
    with tarfile.open(archive) as tar_file:
        tar_file.extractall(directory)
    source = directory / f"horovod-{_HOROVOD_VERSION}"
    for name, old, new in _PATCHES:
        text = (source / name).read_text()
        assert old in text, f"{name} lacks the text to patch"
        (source / name).write_text(text.replace(old, new))
    return source


def _run_pip(arguments: list[str | Path], failure_message: str, variables: dict[str, str] | None = None) -> None:
    """Run pip, forwarding the index URL from uv's variables if PIP_INDEX_URL is unset."""
    index_url = os.environ.get("PIP_INDEX_URL") or os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    pip_variables = {"PIP_DISABLE_PIP_VERSION_CHECK": "1"} | ({"PIP_INDEX_URL": index_url} if index_url else {})
    run_tool([sys.executable, "-m", "pip", *arguments], failure_message, pip_variables | (variables or {}))
