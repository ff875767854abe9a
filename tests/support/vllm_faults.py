"""For vLLM's --worker-extension-cls: faults in the loading of weights that the server does not report."""

import torch


class Faults:
    def lose_writes(self, fault="", name=""):
        """Gives the last worker this one fault in its next updates: `name` stays stale, or is written as zeros."""
        if self.rank != self.parallel_config.world_size - 1:
            return
        model = self.get_model()
        load = vars(self).setdefault("sound_load_weights", model.load_weights)

        def load_weights(tensors):
            parameter = model.get_parameter(name).data
            before = parameter.clone()
            loaded = load(tensors)
            if fault == "tensor":
                parameter.copy_(before)
            elif fault == "expert":
                parameter[2] = before[2]
            elif fault == "zeros" and name in loaded:
                parameter[2] = 0
            return loaded

        load_weights.__dict__.update(load.__dict__)  # vLLM marks the function that it has wrapped.
        model.load_weights = load_weights if fault else load

    def quantise_wrongly(self, fault="", name=""):
        """The same for FP8: one expert of `name` is left at zero, or an older `name` comes back after the update."""
        if self.rank != self.parallel_config.world_size - 1:
            return
        engine, model = self.weight_transfer_engine, self.get_model()
        vars(engine).pop("finish_weight_update", None)
        load = vars(self).setdefault("sound_load_weights", model.load_weights)
        finish, older = engine.finish_weight_update, model.get_parameter(name).float() / 2 if fault else None

        def load_all_but_an_expert(tensors):
            lost = name.replace("routed_experts.w2_weight", "down_proj")
            return load(
                (own, tensor.index_fill(0, torch.tensor(-1), 0) if own == lost else tensor) for own, tensor in tensors
            )

        def finish_and_fall_back():
            finish()
            model.get_parameter(name).data.copy_(older)

        load_all_but_an_expert.__dict__.update(load.__dict__)
        model.load_weights = load_all_but_an_expert if fault == "zeros" else load
        if fault == "stale":
            engine.finish_weight_update = finish_and_fall_back
