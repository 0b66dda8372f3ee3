"""The optimizer that `shard` returns. This file adds saving and loading to `_stepping`."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardopt import _deepspeed_files, _importing, _launch, _native, _saving
from shardopt._native import UsageError
from shardopt._rules import Kernels, OwnStep
from shardopt._stepping import SteppingOptimizer

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Resumed:
    step: int
    #: What this rank gave to `save`. One that did not exist then gets what all had in common.
    state: Any
    #: What each rank gave.
    states: list[Any] = field(repr=False)
    folder: Path
    #: The checkpoints that `fall_back` passed over.
    damaged: list[Path]
    #: The model's and the checkpoint's names that were not loaded.
    missing: list[str]
    unused: list[str]


class Optimizer(SteppingOptimizer):
    """Owns one rank's share of a model's weights, gradients and optimizer state. `shard` makes one.

    All ranks must make the same calls, in the same order. If they do not, each gets a `GroupError`
    that names the calls. But any rank may read or save alone, and make a call that is marked local.
    """

    def save(
        self,
        folder: StrPath,
        state: Any = None,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        background: bool = False,
        frozen: bool = True,
        allow_gradients: bool = False,
    ) -> Path:
        """Writes a checkpoint into a new subfolder of `folder`, which it returns.

        Args:
            folder: All ranks must see it.
            state: This rank's own data, of the kinds that `torch.load` takes with `weights_only`.
                Bytes are stored as they are, for a C++ trainer to read. If a rank saves alone, its
                state stands for all.
            keep: Removes older checkpoints, but for this many and the multiples of `keep_every`.
            background: Returns once the shard has been copied, and writes it on a thread.
            frozen: False leaves the frozen weights out.
            allow_gradients: Saves the last step even amid an accumulation, which a resume lacks.
        """
        self._model.require_ready("save")
        allow_gradients |= self._model.gradients.are_applied
        allow_gradients |= not any(each.has_gradient for each in self._update.params)
        if isinstance(self._update, Kernels):
            self._update.take_state()
        have_all_come = self._ranks.meet("save", ascii(os.fspath(folder)))
        with _launch.together(self._ranks, "save") if have_all_come else contextlib.nullcontext():
            data = _saving.pack_state(state, self._settings_dict())
            arrays = _saving.pack_arrays(self._update)
        return self._engine.save(
            folder, data, keep, keep_every, background, frozen, allow_gradients, arrays
        )

    def _set_other_gradients_aside(self) -> None:
        """The engine refuses to resume while it has any. No step of ours awaits these."""
        own = set() if self._model.gradients.are_applied else set(self._update.params)
        self._model.gradients.set_aside([each for each in self._model.params if each not in own])
        self._model.gradients.follow_drops()

    def wait_for_save(self) -> None:
        """Returns once the background save is complete, and raises if it failed."""
        self._engine.wait_for_save()

    def resume(
        self,
        folder: StrPath,
        *,
        step: int | None = None,
        fall_back: bool = False,
        allow_missing: bool = False,
        skip: Sequence[str] = (),
    ) -> Resumed | None:
        """Loads the checkpoint that was saved last, from any number of ranks and any stage.

        As `load_state_dict` would, it also restores the settings of the param groups. It returns
        None if `folder` is new or empty. docs/checkpoints.md explains the options.
        """
        self._model.require_ready("resume")
        self._set_other_gradients_aside()
        self.wait_for_save()
        self._prepare_for(*_saving.saved_rules(self._model, Path(folder), step))
        fault_of = functools.partial(_saving.fault_of, self._model)
        found = self._engine.resume(folder, step, fall_back, allow_missing, skip, fault_of)
        if found is None:
            return None
        self._note_loaded()
        _saving.unpack_arrays(self._update, found)
        ranks = len(_saving.own_files(self._model, found))
        saved = [_saving.unpack_state(data) for data in found.states[:ranks]]
        groups = saved[0].get("optimizer", {}).get("param_groups", [])
        if [each.get("rule") for each in groups] == [
            each.get("rule") for each in self.param_groups
        ]:
            self._load_settings(groups)
        if isinstance(self._update, Kernels):
            self._update.show_state()
        states = [each["state"] for each in saved]
        own = states[self.rank] if self.rank < len(states) else _saving.common_part(states)
        return Resumed(
            found.step, own, states, found.folder, found.damaged, found.missing, found.unused
        )

    def _prepare_for(self, saved_rules: dict[str, str], is_old: bool) -> None:
        """Makes room for all moments of a checkpoint."""
        model, update = self._model, self._update
        if isinstance(update, OwnStep) and (
            rules := _saving.rules_to_continue(update, saved_rules, is_old)
        ):
            for group, rule in zip(self.param_groups, rules, strict=True):
                group["rule"] = rule
            self.state.clear()
            model.refresh()
            self._update = Kernels(model, self._holder)
        listed = [model.by_tensor[each] for each in update.tensors if each in model.by_tensor]
        if frozen := [each for each in listed if not each.is_trained and each.name in saved_rules]:
            model.make_trainable(*frozen)

    def load_weights(
        self,
        path: StrPath,
        *,
        prefix: str = "",
        allow_missing: bool = False,
        rename: Callable[[str], str] | None = None,
        allow_resize: bool = False,
    ) -> _native.LoadedWeights:
        """Loads a safetensors file, an index, their folder or a checkpoint. No rank holds it whole.

        The result names what was `missing`, `unused` and `resized`. docs/checkpoints.md explains
        the options.
        """
        self._model.require_ready("load_weights")
        # Hugging Face leaves a model's stem out of the names in some files.
        stems = [
            "",
            *(
                f"{root.base_model_prefix}."
                for root in self._model.roots.values()
                if hasattr(root, "base_model_prefix")
            ),
        ]
        known = {*self._model.by_name, *self._model.buffers.read()}

        def with_stem(name: str) -> str:
            return next((stem + name for stem in stems if prefix + stem + name in known), name)

        loaded = self._engine.load_weights(
            path, prefix, allow_missing, rename or with_stem, allow_resize
        )
        self._note_loaded()
        return loaded

    def export(
        self,
        path: StrPath,
        *,
        prefix: str = "",
        trainable_only: bool = False,
        dtype: str = "fp32",
        ema: bool = False,
        max_shard_bytes: int | None = None,
    ) -> None:
        """Writes the whole master weights and the buffers as safetensors, one tensor at a time."""
        self._model.require_ready("export")
        self._engine.export(path, prefix, trainable_only, dtype, ema, max_shard_bytes)

    def import_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the moments and step counts from the `state_dict` of one of PyTorch's optimizers.

        Its parameters must be this optimizer's, in the same order unless it has their names. Each
        rank passes it, as loaded by `torch.load(..., weights_only=True, mmap=True)`. It has no
        weights, so load those into the model first.
        """
        self._model.require_ready("import_state_dict")
        if isinstance(self._update, OwnStep):
            self.load_state_dict(dict(state_dict))
            return
        with _launch.together(self._ranks, "import_state_dict"):
            run = _importing.from_state_dict(state_dict, self._model, self.param_groups)
            given = run.for_engine()
        try:
            self._import(given)
        except _native.FileError as error:
            raise UsageError(str(error)) from None
        if run.groups is not None:
            self._load_settings(run.groups)
        self._note_loaded()
        self._update.show_state()

    def import_deepspeed(self, folder: StrPath) -> dict[str, Any]:
        """Takes the weights, moments and step counts from a checkpoint of ZeRO stage 1, 2 or 3.

        It needs no DeepSpeed, and runs no code from the files. It returns the rest of the model's
        file, which has "global_steps", "lr_scheduler" and the trainer's own `client_state`.
        """
        self._model.require_ready("import_deepspeed")
        with _launch.together(self._ranks, "import_deepspeed", _native.FileError):
            found = _deepspeed_files.folder_of(Path(folder), self.rank, self.world_size)
        with _launch.together(self._ranks, "import_deepspeed", _native.FileError):
            run, rest = _deepspeed_files.read(found, self._model)
            given = run.for_engine()
        self._import(given)
        self._note_loaded()
        if isinstance(self._update, Kernels):
            self._update.show_state()
        return rest

    def _import(self, given: tuple[Any, ...]) -> None:
        self._set_other_gradients_aside()
        self._engine.import_state(*given)

    def _note_loaded(self) -> None:
        self._model.note_new_weights()
        self._follow_config_schedule()

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's. Its tensors are the state itself, and are gathered when they are used."""
        if not self._model.passes.is_gathered:
            self._model.require_ready("state_dict")
        return self._update.state_dict() | {"counts": self._engine.counts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As PyTorch's. Each rank passes all of it, and keeps its own share."""
        groups = state_dict["param_groups"]
        has_params = all("params" in group for group in groups)
        sizes = [len(each["params"]) if has_params else None for each in groups]
        own = [len(each["params"]) if has_params else None for each in self.param_groups]
        if sizes != own:
            raise UsageError(
                f"the state_dict has param groups of the sizes {sizes}, and the optimizer of {own}"
            )
        if has_params:
            self._model.require_ready("load_state_dict")
            self._update.load_state_dict({k: v for k, v in state_dict.items() if k != "counts"})
            steps = [int(each.get("step", 0)) for each in state_dict["state"].values()]
            counts = state_dict.get("counts", (max(steps, default=0), 0, 0, 0, 0))
            self._engine.counts = tuple(counts)
        self._load_settings(groups)

    def _settings_dict(self) -> dict[str, Any]:
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self.param_groups
        ]
        return {"state": {}, "param_groups": groups}

    def _load_settings(self, groups: list[dict[str, Any]]) -> None:
        for group, saved in zip(self.param_groups, groups, strict=True):
            kept = ("params", "param_names", "rule")
            group.update({key: value for key, value in saved.items() if key not in kept})
        self._follow_config_schedule()
