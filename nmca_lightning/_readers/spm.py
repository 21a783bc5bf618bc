"""SPM's M/EEG files, from SPM5 to SPM12: a ``.mat`` header beside a ``.dat`` of samples."""

from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from nmca_lightning._data.streams import check_size
from nmca_lightning._readers.source import reading
from nmca_lightning.errors import InputError

_TYPE_CODES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4"}
_CHANNEL_TYPES = {
    **dict.fromkeys(("MEG", "MEGMAG", "MEGGRAD"), "mag"),  # As in MNE, axial gradiometers too.
    **dict.fromkeys(("EOG", "HEOG", "VEOG"), "eog"),
    "MEGPLANAR": "grad",
    "EEG": "eeg",
}
_SI = {"uV": 1e-6, "µV": 1e-6, "\\muV": 1e-6, "mV": 1e-3, "fT": 1e-15, "fT/mm": 1e-12}


def _items(value: Any) -> list[Any]:
    """SciPy drops the list around a single struct or string."""
    return [value] if isinstance(value, dict | str) else list(np.ravel(value))


def _samples(header: Path, name: str, shape: tuple[int, ...], dtype: str, offset: int) -> Any:
    """(channels, samples, trials). The header's own path is usually that of another machine."""
    names = [PureWindowsPath(name).name, f"{header.stem}.dat"]
    path = next((p for p in map(header.with_name, names) if p.is_file()), None)
    if path is None:
        raise InputError(f"{header} needs its data file, {names[0]}, beside it")
    check_size(shape, str(path))
    values = np.fromfile(path, dtype, int(np.prod(shape)), offset=offset)
    if values.size < np.prod(shape):
        raise InputError(f"{path} is cut short: it has {values.size} of {np.prod(shape)} values")
    return values.reshape(shape, order="F").astype(np.float64)


def _factor(value: Any, shape: tuple[int, ...], default: float) -> Any:
    """A scale or intercept that broadcasts over ``shape``; SciPy has dropped its unit axes."""
    if isinstance(value, dict):
        axes = np.ravel(value["dim"])
        sizes = [size if axis in axes else 1 for axis, size in enumerate(shape, 1)]
        return np.reshape(value["values"], sizes, order="F")
    if np.size(value) <= 1:
        return float(np.ravel(value)[0]) if np.size(value) else default
    sizes = [shape[0], 1, -1] if np.size(value) < np.prod(shape) else list(shape)
    return np.reshape(value, sizes, order="F")


def _spm5(path: Path, header: dict[str, Any]) -> dict[str, Any]:
    channels, events = header["channels"], header["events"]
    shape = tuple(int(header[size]) for size in ("Nchannels", "Nsamples", "Nevents"))
    datatype = header.get("datatype", "int16")
    dtype = np.dtype("float32" if datatype == "float" else datatype).newbyteorder("<")
    values = _samples(path, header["fnamedat"], shape, dtype.str, 0)

    def listed(*fields: str) -> np.ndarray:
        numbers = np.concatenate([np.ravel(channels.get(field, [])) for field in fields])
        return np.isin(np.arange(1, shape[0] + 1), numbers)

    modality = str(header.get("modality", "MEG" if "meg" in path.stem.lower() else "EEG"))
    return {
        "values": values * _factor(header.get("scale", []), shape, 1),
        "names": _items(channels["name"]),
        "types": np.where(listed("heog", "veog"), "EOG", np.where(listed("eeg"), modality, "")),
        "units": ["fT" if modality == "MEG" else "uV"] * shape[0],
        "bad_channels": listed("Bad"),
        "conditions": [str(int(code)) for code in np.ravel(events["code"])],
        "bad_trials": np.ravel(events.get("reject", [])),
        "rate": float(header["Radc"]),
        "onset": -float(events["start"]) / float(header["Radc"]),
    }


def _spm12(path: Path, header: dict[str, Any]) -> dict[str, Any]:
    channels, trials = _items(header["channels"]), _items(header["trials"])
    shape = (len(channels), int(header["Nsamples"]), len(trials))
    array = header["data"].get("y", header["data"])  # SPM8 keeps it one level down.
    dtype = (">" if array["be"] else "<") + _TYPE_CODES[int(array["dtype"])]
    values = _samples(path, array["fname"], shape, dtype, int(array["offset"]))
    slope, intercept = _factor(array["scl_slope"], shape, 1), _factor(array["scl_inter"], shape, 0)
    return {
        "values": values * slope + intercept,
        "names": [channel["label"] for channel in channels],
        "types": [channel["type"] for channel in channels],
        "units": [channel["units"] for channel in channels],
        "bad_channels": [np.any(channel["bad"]) for channel in channels],
        "conditions": [str(trial["label"]) for trial in trials],
        "bad_trials": [np.any(trial["bad"]) for trial in trials],
        "rate": float(header["Fsample"]),
        "onset": float(header["timeOnset"]),
    }


def is_spm(path: Path) -> bool:
    """Whether a ``.mat`` file is the header of a ``.dat`` file beside it."""
    if not path.with_suffix(".dat").is_file():
        return False
    import scipy.io

    try:
        return any((name, kind) == ("D", "struct") for name, _, kind in scipy.io.whosmat(path))
    except Exception:  # The reader of plain MATLAB files will say what is wrong.
        return False


def read_spm(path: str | Path) -> Any:
    """An ``mne.EpochsArray`` in SI units, without bad trials; a ``RawArray`` if continuous."""
    import mne
    import scipy.io

    with reading(path, "an SPM M/EEG file"):
        header = scipy.io.loadmat(path, simplify_cells=True).get("D")
        if not isinstance(header, dict) or "Nsamples" not in header:
            raise InputError(f"{path} is not an SPM M/EEG header: it has no struct D")
        if "Nfrequencies" in header or header.get("transform", {}).get("ID", "time") != "time":
            raise InputError(f"{path} holds time-frequency data; give the time series")
        file = (_spm5 if "Radc" in header else _spm12)(Path(path), header)
        types = [_CHANNEL_TYPES.get(str(kind).upper(), "misc") for kind in file["types"]]
        info = mne.create_info([str(name) for name in file["names"]], file["rate"], types, "error")
        info["bads"] = [info["ch_names"][c] for c in np.flatnonzero(file["bad_channels"])]
        to_si = np.array([_SI.get(str(unit), 1) for unit in file["units"]])
        values = file["values"].transpose(2, 0, 1) * to_si[:, None]
        if header.get("type") == "continuous":
            return mne.io.RawArray(values[0], info, verbose="error")
        names, codes = np.unique(file["conditions"], return_inverse=True)
        events = np.c_[np.arange(len(codes)) * values.shape[2], 0 * codes, codes + 1]
        event_id = {str(name): code for code, name in enumerate(names, 1)}
        epochs = mne.EpochsArray(values, info, events, file["onset"], event_id, verbose="error")
        return epochs.drop(np.flatnonzero(file["bad_trials"]), verbose="error")
