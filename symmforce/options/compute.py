"""The options that say where a model is evaluated."""

from dataclasses import dataclass
from typing import Literal

from symmforce.options.declaring import OnResume, option


@dataclass(frozen=True)
class ComputeOptions:
    """Where and how the model is evaluated."""

    on_resume = OnResume.OF_THE_MACHINE

    device: str = option("auto", "cpu, cuda or cuda:N. auto takes a GPU for large work.")
    dtype: Literal["float32", "float64"] = option(
        "float32", "Precision. Total energies are always float64.", on_resume=OnResume.CHANGEABLE
    )
    backend: Literal["auto", "reference", "numba", "triton"] = option(
        "auto", "Kernels; auto: the device's own."
    )
    threads: int | None = option(None, "CPU threads. Default: as many as torch uses.", 1, 1024)
    neighbor_list: Literal["vesin", "ase"] = option(
        "vesin", "The library that finds neighbours; ase also replaces the engines' Verlet list."
    )


@dataclass(frozen=True)
class ExportOptions:
    """How an exported library evaluates the model."""

    dtype: Literal["float32", "float64"] = option("float32", "Precision. Total energies are always float64.")
