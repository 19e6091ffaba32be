"""`save` and `load`. A model is built again from its constructor's arguments, and then given its state."""

import inspect
import os
import pickle
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gpytorch
import torch

from gpyx.data import new_inputs, read_inputs
from gpyx.models.base import ReadyModel
from gpyx.saving.codec import Decoder, Encoder, priors_of
from gpyx.saving.predictor import Predictor, without_data

FORMAT, VERSION = "gpyx model", 1


def save(model: ReadyModel, path: str | os.PathLike[str], *, data: bool = True) -> None:
    """Write a ready-made model to one file. If that fails, any file at `path` stays as it was.

    Args:
        data: If false, an `RVM` or a `FICGP` keeps only what `predict` needs, and loads as a `Predictor`.
    """
    if not isinstance(model, ReadyModel):
        raise TypeError(
            f"save takes a ready-made model, such as a VecchiaGP or an estimator's model_; got a "
            f"{type(model).__name__}. Save the state_dict of any other."
        )
    encode = Encoder()
    content = encode(_recipe(model) if data else without_data(model))
    whole = {"format": FORMAT, "version": VERSION, "has_data": data, "needs": list(encode.own)}
    # Through a link, the file that it points to is the one to replace.
    target = Path(path).resolve()
    with TemporaryDirectory(dir=target.parent, prefix=".gpyx") as folder:
        draft = Path(folder) / "model"
        with draft.open("wb") as file:
            torch.save(whole | {"content": content}, file)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)


def load(path: str | os.PathLike[str], /, *own: Any, **own_by_name: Any) -> Any:
    """Read what `save` wrote, onto the CPU and in eval mode. No code is taken from the file.

    Args:
        *own: Any classes and functions of yours that the model uses, such as a kernel or a basis.
        **own_by_name: The same, for those without a name or with a new one, as in `basis=lambda x: x`.

    Returns:
        A model of the class that was saved; or a `Predictor`, if it was saved without its data.
    """
    with open(path, "rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise ValueError(f"{path} is damaged, or was not written by gpyx.save.") from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by gpyx.save. For a state_dict, use load_state_dict.")
    if saved["version"] > VERSION:
        raise ValueError(f"{path} has format {saved['version']}, and this gpyx reads {VERSION}. Upgrade it.")
    given = {each.__name__: each for each in own} | own_by_name
    if missing := [name for name in saved["needs"] if name not in given]:
        arguments = ", ".join(f"{name}=..." for name in missing)
        raise ValueError(
            f"The model uses code of yours, which a file does not hold. Call load(path, {arguments})."
        )
    content = Decoder(given)(saved["content"])
    return _rebuild(content) if saved["has_data"] else Predictor(*content)


def _recipe(model: ReadyModel) -> dict[str, Any]:
    """The constructor's arguments, and all that may have been changed since."""
    arguments, (x,) = dict(model.arguments), model.train_inputs
    inputs = model.schema.of_inputs()
    for name, value in arguments.items():
        if name == "x":
            arguments[name] = read_inputs(value, arguments.get("covariates"), arguments.get("groups"))
        elif inputs.names and set(inputs.names) <= set(getattr(value, "columns", ())) and name != "y":
            arguments[name] = new_inputs(value, x[:, model.schema.inputs], inputs)
    modules = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, gpytorch.Module) and not path.startswith("covar_module.base_kernel")
    }
    return {
        "class": type(model),
        "arguments": arguments,
        "base_kernel": model.covar_module.base_kernel,
        "options": {path: _options(modules[path]) for path in ("", "covar_module")},
        "constraints": {path: module._constraints for path, module in modules.items()},
        "priors": {path: _added_priors(module) for path, module in modules.items()},
        "rows": {"x": x, "y": model.train_targets, "per_row": model.observations.per_row()},
        "state": dict(model.state_dict()),
        "frozen": [name for name, part in model.named_parameters() if not part.requires_grad],
    }


def _rebuild(recipe: dict[str, Any]) -> ReadyModel:
    if not (isinstance(recipe["class"], type) and issubclass(recipe["class"], ReadyModel)):
        raise ValueError("The file does not describe a ready-made model.")
    # The constructor gave its warnings when the model was first built.
    with warnings.catch_warnings(action="ignore"):
        model = recipe["class"](**recipe["arguments"])
    model.covar_module.base_kernel = recipe["base_kernel"]
    for path, options in recipe["options"].items():
        for name, value in options.items():
            if getattr(model.get_submodule(path), name, value) != value:
                setattr(model.get_submodule(path), name, value)
    for path, constraints in recipe["constraints"].items():
        for name, constraint in constraints.items():
            model.get_submodule(path).register_constraint(name.removesuffix("_constraint"), constraint)
    for path, priors in recipe["priors"].items():
        for name, parts in priors.items():
            model.get_submodule(path).register_prior(name, *parts)
    rows = recipe["rows"]
    model.to(rows["x"]).set_train_data(rows["x"], rows["y"], strict=False)
    for name, values in rows["per_row"].items():
        setattr(model.likelihood, name, values)
    model.load_state_dict(recipe["state"])
    for name, part in model.named_parameters():
        part.requires_grad_(name not in recipe["frozen"])
    return model.eval()


def _options(module: gpytorch.Module) -> dict[str, Any]:
    """The constructor's plain arguments that can also be set afterwards, such as `num_neighbors`."""
    values = {
        name: getattr(module, name)
        for name in inspect.signature(type(module).__init__).parameters
        if name in vars(module) or getattr(getattr(type(module), name, None), "fset", None)
    }
    return {name: value for name, value in values.items() if isinstance(value, int | float | str | None)}


def _added_priors(module: gpytorch.Module) -> dict[str, tuple[Any, ...]]:
    """Without those on a function of gpyx's own, which the constructor registers."""
    return {
        name: parts
        for name, parts in priors_of(module).items()
        if not getattr(parts[1], "__module__", "").startswith("gpyx.")
    }
