from megatron_alive.models.weight_files import prediction_layers, warn_of_prediction_layers  # noqa: F401
