"""21-cm lightcones in 21cmFAST 4's constant-efficiency model, from its own code or from torch."""

from reion.simulators import Package

PACKAGE = Package(
    parts={
        "simulator": {"lightcone": f"{__name__}.simulator:Lightcone"},
        "compressor": {
            "quantile_net": f"{__name__}.compressors.quantile_net:QuantileNet",
            "scattering": f"{__name__}.compressors.scattering:ScatteringNet",
            "slice_net": f"{__name__}.compressors.slice_net:SliceNet",
            "power": f"{__name__}.compressors.power:Power",
            "zhao_cnn": f"{__name__}.compressors.zhao_cnn:ZhaoCnn",
            "pooled_cnn": f"{__name__}.compressors.pooled_cnn:PooledCnn",
        },
    },
    sections=f"{__name__}.sections:LightconeSections",
    comparisons={"power_mcmc": "power spectrum"},
    attributes=("history", "redshifts", "x_hi", "midpoint", "midpoint_quantiles"),
    config_converter=f"{__name__}.input_parameters:convert_to_config",
)
