"""What to install for an optional feature.

A hint names the dependencies themselves, and not the extra of setup.cfg that holds them. That works however minidl
was installed: from a clone, a wheel or git.
"""

import shlex

REQUIREMENTS = {
    "fast": ["numba"],
    "cuda12": ["cupy-cuda12x[ctk]>=14.2,<15", "ml_dtypes", "numpy>=2.1.2"],
    "cuda13": ["cupy-cuda13x[ctk]>=14.2,<15", "ml_dtypes", "numpy>=2.1.2"],
    "video": ["av>=19"],
    "onnx": ["onnx"],
    "heic": ["pillow-heif"],
    "hub": ["huggingface_hub", "pooch"],
    "mpi": ["mpi4py", "mpich"],
}


def install_hint(extra: str) -> str:
    """The words that tell a user how to get an extra, such as "run `pip install numba`"."""
    # Double quotes, because the shells of both Linux and Windows take them.
    words = [word if shlex.quote(word) == word else f'"{word}"' for word in REQUIREMENTS[extra]]
    return f"run `pip install {' '.join(words)}`"
