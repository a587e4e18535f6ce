"""GPUs for the stand-in NVML, which tests/telemetry/nvml_standin.cpp describes."""

from driver import BIN

IDLE = {
    "utilisation": 0,
    "memory": 5_000_000,
    "demand": 70_000,
    "limit": 700_000,
    "throttle": 0,
    "has_energy": 1,
    "settable": 1,
}


class Gpus:
    def __init__(self, folder, count):
        self.folder = folder / "gpus"
        self.env = {"NVML_STANDIN": str(self.folder), "LD_LIBRARY_PATH": str(BIN.parent / "standin")}
        for index in range(count):
            (self.folder / str(index)).mkdir(parents=True)
            self.set(index, uuid=f"GPU-{index}a", **IDLE)

    def set(self, index, **answers):
        """None makes an answer "not supported"."""
        for name, value in answers.items():
            path = self.folder / str(index) / name
            path.unlink() if value is None else path.write_text(str(value))

    def read(self, index, name):
        path = self.folder / str(index) / name
        return [int(word) for word in path.read_text().split()] if path.exists() else []

    def under_ranks(self, *indices):
        return self.env | {"ISOGRAD_ASSUME_GPUS": ",".join(f"GPU-{index}a" for index in indices)}
