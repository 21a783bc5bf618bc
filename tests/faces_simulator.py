"""A simulated Multi-modal Face Dataset, written in the layout of either release.

python tests/faces_simulator.py FOLDER [spm5|spm12] [EFFECT]
"""

import struct
import sys
from pathlib import Path

import numpy as np
import scipy.io

TIMES = np.arange(-40, 121) / 200
EEG_NAMES = [f"{bank}{number}" for bank in "ABCD" for number in range(1, 33)]
N_SOURCES = 12


def draw_trials(rng, mixing, codes, times, effect):
    """(trials, times, channels) of about unit size; code 1 is a face and 2 is scrambled.

    Every source drifts slowly within a trial, so neighbouring samples give their trial away.
    The first four also follow the stimulus, and the first of those follows the condition.
    """
    speeds, phases = rng.uniform(0, [[[[3]]], [[[2 * np.pi]]]], (2, len(codes), 1, N_SOURCES))
    sources = np.sin(2 * np.pi * speeds * times[:, None] + phases)
    peaks = np.exp(-(((times[:, None] - [0.1, 0.17, 0.35]) / 0.04) ** 2))
    sources[..., 1:4] += 3 * peaks
    sources[..., 0] += 2 * effect * np.outer(3 - 2 * codes, np.clip(times / 0.05, 0, 1))
    clean = sources @ mixing / np.sqrt(N_SOURCES)
    offsets = rng.normal(0, 0.2, (len(codes), 1, mixing.shape[1])) * (times[:, None] > 0)
    return 2 * np.tanh(clean / 2) + offsets + rng.normal(0, 0.1, clean.shape)


def write_spm5(path, trials, codes, names, modality, scale_as_struct=False):
    values = trials.transpose(2, 1, 0)
    scale = np.abs(values).max(1, keepdims=True) / 32767
    np.round(values / scale).astype("<i2").ravel("F").tofile(path.with_suffix(".dat"))
    n_eog = 2 if modality == "EEG" else 0
    header = {
        "Nchannels": len(names),
        "Nsamples": values.shape[1],
        "Nevents": len(codes),
        "Radc": 200,
        "fnamedat": f"{path.stem}.dat",
        "modality": modality,
        "scale": {"dim": [1, 3], "values": scale[:, 0]} if scale_as_struct else scale,
        "channels": {
            "name": np.array(names, object),
            "eeg": np.arange(1, len(names) + 1 - n_eog),
            "heog": len(names) - 1 if n_eog else 0,
            "veog": len(names) if n_eog else 0,
            "Bad": [],
        },
        "events": {"code": codes, "reject": 0 * codes, "start": 40, "stop": 120},
    }
    scipy.io.savemat(path, {"D": header})


def continuous(rng, mixing, codes, rate, effect, delay=0.0):
    """One trial a second: (samples, channels), and each trigger's sample."""
    onset = round(0.3 * rate)
    trials = draw_trials(rng, mixing, codes, (np.arange(rate) - onset) / rate - delay, effect)
    return trials.reshape(-1, mixing.shape[1]), np.arange(len(codes)) * rate + onset


def write_bdf(path, microvolts, triggers, rate):
    names = [*EEG_NAMES, *(f"EXG{number}" for number in range(1, 9)), "Status"]
    status = np.full(len(microvolts), 1 << 20)  # BioSemi's "in range" flag.
    status[triggers[:, None] + np.arange(4)] += 1
    n_records = len(status) // rate
    fixed = [("BIOSEMI", 7), ("", 160), ("01.01.09", 8), ("12.00.00", 8)]
    fixed += [(256 * (len(names) + 1), 8), ("24BIT", 44), (n_records, 8), (1, 8), (len(names), 4)]
    each = [("", 80), ("uV", 8), (-262144, 8), (262143, 8), (-8388608, 8), (8388607, 8)]
    each += [("", 80), (rate, 8), ("", 32)]
    fields = [*fixed, *((name, 16) for name in names), *(f for f in each for _ in names)]
    counts = np.c_[np.round(microvolts * 32), status].astype("<i4")
    records = np.ascontiguousarray(counts.reshape(n_records, rate, -1).transpose(0, 2, 1))
    header = b"\xff" + "".join(str(text).ljust(size) for text, size in fields).encode()
    path.write_bytes(header + records.view(np.uint8).reshape(-1, 4)[:, :3].tobytes())


def write_ctf(folder, femtotesla, triggers, codes, rate):
    folder.mkdir()
    n_samples, n_sensors = femtotesla.shape
    header = bytearray(1844)
    header[:8] = b"MEG41RS\0"
    struct.pack_into(">255s255sih", header, 778, b"12:00", b"01/01/2009", n_samples, n_sensors + 2)
    struct.pack_into(">ddh", header, 1296, rate, n_samples / rate, 1)
    header += bytes(2)  # No filters.
    for name in [*(f"MLC{number:03}-2908" for number in range(n_sensors)), "BG1-2908", "UPPT001"]:
        header += struct.pack("32s", name.encode())
    for kind, gain in [(5, 1e17)] * n_sensors + [(0, 1e17), (11, 1)]:
        record = struct.pack(
            ">hhi4dhhi8d", kind, 0, 0, gain, 1, 1, 0, 2, 0, 0, 1, 1, 9, 0, 0, 0, 1, 0
        )
        header += record.ljust(48 + 16 * 80, b"\0")
    # MNE wants a compensation record, which ties a sensor to a reference channel.
    header += struct.pack(">h32s4sih1550s400s", 1, b"MLC000-2908", b"G1BR", 0, 1, b"BG1-2908", b"")
    (folder / f"{folder.stem}.res4").write_bytes(header)
    trigger = np.zeros(n_samples)
    trigger[triggers[:, None] + np.arange(4)] = codes[:, None]
    counts = np.round(np.c_[femtotesla * 100, 0 * trigger, trigger]).T.astype(">i4")
    (folder / f"{folder.stem}.meg4").write_bytes(b"MEG41CP\0" + counts.tobytes())
    coils = {"nasion": (7, 7), "left ear": (-5, 5), "right ear": (5, -5)}
    (folder / f"{folder.stem}.hc").write_text(
        "".join(
            f"measured {coil} coil position relative to {frame} (cm):\nx = {x}\ny = {y}\nz = 0\n"
            for frame in ("dewar", "head")
            for coil, (x, y) in coils.items()
        )
    )


def simulate_faces(root, release="spm5", effect=1.0, n_trials=172, seed=0, eeg_rate=256):
    """Write the data set under ``root``, with ``n_trials`` a run; ``effect=0`` plants nothing.

    The SPM5 release has two runs of EEG and one of MEG, and the raw release two of each. Real
    raw EEG has ``eeg_rate=2048``. Returns the trials' codes by modality.
    """
    rng, root = np.random.default_rng(seed), Path(root)
    for folder in ("EEG", "MEG"):
        (root / folder).mkdir(parents=True)
    eeg_codes, meg_codes = (rng.permutation(np.arange(n_trials) % 2 + 1) for _ in range(2))
    if release == "spm5":
        eeg_codes = np.tile(eeg_codes, 2)
        eeg = draw_trials(rng, rng.normal(size=(N_SOURCES, 130)), eeg_codes, TIMES, effect)
        meg = draw_trials(rng, rng.normal(size=(N_SOURCES, 151)), meg_codes, TIMES, effect)
        write_spm5(root / "EEG/e_eeg.mat", 10 * eeg, eeg_codes, [*EEG_NAMES, "HEOG", "VEOG"], "EEG")
        names = [f"MLC{number}" for number in range(151)]
        write_spm5(root / "MEG/e_meg.mat", 100 * meg, meg_codes, names, "MEG", scale_as_struct=True)
        return {"eeg": eeg_codes, "meg": meg_codes}
    labels = np.where(eeg_codes == 1, "faces", "scrambled")
    (root / "EEG/condition_labels.txt").write_text("\n".join(labels))
    meg_codes = rng.permutation(np.arange(n_trials - 4) % 2 + 1)
    eeg_mixing, meg_mixing = rng.normal(size=(N_SOURCES, 136)), rng.normal(size=(N_SOURCES, 274))
    for run in (1, 2):
        eeg, triggers = continuous(rng, eeg_mixing, eeg_codes, eeg_rate, effect)
        write_bdf(root / f"EEG/faces_run{run}.bdf", 10 * eeg + 500, triggers, eeg_rate)
        meg, triggers = continuous(rng, meg_mixing, meg_codes, 480, effect, delay=0.025)
        folder = root / f"MEG/SPM_CTF_MEG_example_faces{run}_3D.ds"
        write_ctf(folder, 100 * meg, triggers, meg_codes, 480)
    return {"eeg": np.tile(eeg_codes, 2), "meg": np.tile(meg_codes, 2)}


if __name__ == "__main__":
    simulate_faces(*sys.argv[1:3], *map(float, sys.argv[3:4]))
