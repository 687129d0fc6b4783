"""Makes the zip of IPython that every room has, from pinned wheels."""

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# IPython also declares jedi, prompt_toolkit and psutil, which only its terminal uses.
_WHEELS = {
    "asttokens-3.0.2-py3-none-any.whl": (
        "9da13157f5b28becde0bd374fc677dcd3c290614264eff096f167c469cd9f933"
    ),
    "executing-2.3.0-py3-none-any.whl": (
        "736e859c9f8701f11fcf516856f26f562e04776387824b43a35a1dfe21c84122"
    ),
    "ipython-9.19.1-py3-none-any.whl": (
        "06158707d8bb83f0bb0f03cc358de185dcf2fe99187bbce03e9971c22616a7c5"
    ),
    "ipython_pygments_lexers-1.2.0-py3-none-any.whl": (
        "6e3bff09c54a4f39050fcf99b4da5e07442831ba14cd1d1537728adf5222ad1f"
    ),
    "matplotlib_inline-0.2.2-py3-none-any.whl": (
        "3c821cf1c209f59fb2d2d64abbf5b23b67bcb2210d663f9918dd851c6da1fcf6"
    ),
    "pexpect-4.9.0-py2.py3-none-any.whl": (
        "7236d1e080e4936be2dc3e326cec0af72acf9212a7e1d060210e70a47e253523"
    ),
    "ptyprocess-0.7.0-py2.py3-none-any.whl": (
        "4b41f3967fce3af57cc7e94b888626c18bf37a083e3651ca8feeb66d492fef35"
    ),
    "pure_eval-0.2.4-py3-none-any.whl": (
        "96cae060a313cfaad51bb761278bfb0e62dc0248d9315a81173752dc546cd37a"
    ),
    "pygments-2.21.1-py3-none-any.whl": (
        "25abec17e464ad42ce80606a0f2f9d9097c59868e168ec41f28620c1d74f15e6"
    ),
    "stack_data-0.6.3-py3-none-any.whl": (
        "d5558e0c25a4cb0853cddad3d77da9891a08cb85dd9f9f91b9f8cd66e511e695"
    ),
    "traitlets-5.16.1-py3-none-any.whl": (
        "f775618166caa0396c8e337099240f2bd3e5e917d203b2e6fbe21a58d3cb1f6b"
    ),
    "typing_extensions-4.16.0-py3-none-any.whl": (
        "481caa481374e813c1b176ada14e97f1f67a4539ce9cfeb3f350d78d6370c2e8"
    ),
}


def _matches(path: Path, digest: str) -> bool:
    return hashlib.sha256(path.read_bytes()).hexdigest() == digest


def fetch(folder: Path) -> list[Path]:
    """Our own source package holds the wheels. A checkout gets them from pip's index."""
    wheels = {folder / name: digest for name, digest in _WHEELS.items()}
    if not all(path.exists() for path in wheels):
        with tempfile.TemporaryDirectory() as scratch:
            wanted = Path(scratch, "wanted.txt")
            pins = [(*name.split("-")[:2], digest) for name, digest in _WHEELS.items()]
            wanted.write_text("".join("{}=={} --hash=sha256:{}\n".format(*pin) for pin in pins))
            download = ["download", "-q", "--no-deps", "--only-binary", ":all:", "-r", wanted]
            subprocess.run([sys.executable, "-m", "pip", *download, "-d", folder], check=True)
    for path, digest in wheels.items():
        if not _matches(path, digest):
            raise RuntimeError(f"{path} does not have the pinned hash. Remove it and build again.")
    return list(wheels)


def _place_of(name: str) -> str | None:
    """Of a wheel's metadata only the licences stay, so that nothing takes it for installed."""
    top, _, rest = name.partition("/")
    if top.endswith(".dist-info"):
        is_licence = any(word in rest.upper() for word in ("LICEN", "COPYING", "AUTHORS"))
        return f"LICENSES/{top.split('-')[0]}.{Path(rest).name}" if is_licence else None
    return None if top.endswith(".data") else name


def build(wheels: list[Path], folder: Path) -> None:
    """Adds it to the cell runner's folder, with a digest for the roots' cache keys to take in."""
    target = folder / "ipython.zip"
    with zipfile.ZipFile(target, "w") as bundle:
        for path in wheels:
            with zipfile.ZipFile(path) as wheel:
                for name in wheel.namelist():
                    if not name.endswith("/") and (place := _place_of(name)):
                        entry = zipfile.ZipInfo(place)  # with a fixed date
                        bundle.writestr(entry, wheel.read(name), zipfile.ZIP_DEFLATED)
    (folder / "_sandroom").mkdir(exist_ok=True)
    digest = hashlib.sha256(target.read_bytes()).hexdigest()
    (folder / "_sandroom/bundle_digest.py").write_text(f"SHA256 = {digest!r}\n")
