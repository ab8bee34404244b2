"""The layer that takes a projection's place, and the adapter modules in it."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from m2a.wrapper.compat import caller_module, children_of, parameters_of, with_side_effects
from m2a.wrapper.config import M2AConfig, active_attributes
from m2a.wrapper.misuse import refuse_bypass
from m2a.wrapper.row_layout import shapes_in_row
from m2a.wrapper.scope import Binding, Frame, Owner, frame_of, scope
from m2a.wrapper.targets import Target
from m2a_kernels import Kron, LoRA, Projection, entry
from m2a_kernels.call import Call
from m2a_kernels.compat import is_hooked, version_of

# The C of a learned token. It did best with steps of 3e-2, and a table's rate and scale give it 1.5e-3.
_TOKEN_GAIN = 20.0


class Adapter(nn.Module):
    """The coarse, fine and general modules of one projection. Each id's own factors live in the model's tables."""

    def __init__(self, target: Target, config: M2AConfig, slot: int, like: dict[str, Any]) -> None:
        """`slot` is this adapter's place among the fine ones, and so its part of a table's row."""
        super().__init__()
        p, q, m, n = target.shape
        self.fine_kind, self.shapes = config.fine_kind if target.fine else None, shapes_in_row(target, config)
        self.first = slot * len(self.shapes)  # its first factor's place among a row's
        self.first_in_block = 0  # and among those of a compiled block, where it is the same in every block
        self.dropout = float(config.dropout)
        self.coarse = config.coarse if target.coarse else None
        self.general = target.fine and config.general
        self.coarse_scale = float(config.coarse_scale)
        default = 1 / (2 * max(1, len(config.attributes)))
        self.fine_scale = default if config.fine_scale is None else float(config.fine_scale)
        self.general_scale = self.fine_scale if config.general_scale is None else float(config.general_scale)

        def uniform(*shape: int, fan_in: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, **like).uniform_(-(fan_in**-0.5), fan_in**-0.5))

        def zeros(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(shape, **like))

        if self.coarse == "lora":
            self.coarse_a = uniform(config.rank, target.d_in, fan_in=target.d_in)
            self.coarse_b = zeros(target.d_out, config.rank)
        elif self.coarse == "kron":
            self.coarse_c = uniform(p, m, fan_in=p)
            self.coarse_d = zeros(1, q, n)
        if self.general:
            self.general_a = uniform(config.rank, target.d_in, fan_in=target.d_in)
            self.general_b = zeros(target.d_out, config.rank)
        attributes = active_attributes(config) if self.fine_kind == "kron" else []
        self.fine_c = nn.ParameterList(
            uniform(p, m, fan_in=p) if target.token is None else nn.Parameter(torch.full((1, 1), _TOKEN_GAIN, **like))
            for _ in attributes
        )
        self.fine_map = nn.ParameterList(
            uniform(q * n, config.id_dim, fan_in=config.id_dim) for _ in attributes if config.storage == "projected"
        )

    def general_parameters(self) -> list[nn.Parameter]:
        return [self.general_a, self.general_b] if self.general else []

    def terms(self, binding: Binding | None) -> tuple[list[LoRA], list[Kron]]:
        """Return this call's terms. Without a binding, the input is one sample and gets the coarse term alone."""
        lora, kron, own = [], [], parameters_of(self)
        dropout = self.dropout if self.training else 0.0
        if self.coarse == "lora":
            lora.append(LoRA(own["coarse_a"], own["coarse_b"], self.coarse_scale, dropout))
        elif self.coarse == "kron":
            first = self.coarse_c.new_zeros(1 if binding is None else binding.samples, dtype=torch.int64)
            kron.append(Kron(self.coarse_c, self.coarse_d, first, self.coarse_scale))
        if binding is None or self.fine_kind is None:
            return lora, kron

        place = self.first_in_block if binding.of_block else self.first
        if self.general and binding.gate is not None:
            lora.append(LoRA(own["general_a"], own["general_b"], self.general_scale, dropout, binding.gate))
        if self.fine_kind == "lora":
            for rows, ids in zip(binding.rows, binding.ids, strict=True):
                lora.append(LoRA(rows[place], rows[place + 1], self.fine_scale, dropout, None, ids))
            return lora, kron
        factors = parameters_of(children_of(self)["fine_c"]).values()
        for index, (c, rows, ids) in enumerate(zip(factors, binding.rows, binding.ids, strict=False)):
            if isinstance(rows, Tensor):
                to_d = self.fine_map[index]
                d = F.linear(rows.to(to_d), to_d).view(-1, *self.shapes[0])
            else:
                d = rows[place]
            kron.append(Kron(c, d, ids, self.fine_scale))
        return lora, kron


class AdaptedLayer(nn.Module):
    """A backbone's layer with its adapter, or with two for the query and value thirds of a fused layer."""

    def __init__(self, base: nn.Module, target: Target, adapters: list[Adapter], owner: Owner) -> None:
        super().__init__()
        self.base = base
        self.adapters = nn.ModuleList(adapters)
        self.name, self.fused, self.fine, self.in_tower = target.name, target.fused, target.fine, target.in_tower
        self.owner, self.group, self.time_major, self.token = owner, None, target.time_major, target.token
        self.in_features, self.out_features = target.d_in, target.d_out * (3 if target.fused else 1)
        self.train(base.training)

    def __getattr__(self, name: str) -> Any:
        """Models read their projections' `weight`, for its dtype, and whatever else their own kind of layer has."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "base" or name.startswith("_"):
                raise
        if name == "weight" and not torch.compiler.is_compiling():
            refuse_bypass(caller_module(), self.name)
        return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Tying weights assigns them."""
        setattr(self.base, name, value) if name in ("weight", "bias") else super().__setattr__(name, value)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        frame = frame_of(self.owner)
        if frame is not None and frame.disabled:
            return self.base(x, *args, **kwargs)
        if self.group is not None and (y := _from_group(self, x, frame)) is not None:
            return y
        linear = None if args or kwargs else _weight_and_bias(children_of(self)["base"])
        if linear is not None:
            return _project([self], [linear], x, frame)[0]
        # The layer is quantised, hooked or of the model's own kind. It may also compute on another device than x's.
        y = self.base(x, *args, **kwargs)
        if self.token is not None:
            with torch.autocast(y.device.type, enabled=False):  # Embeddings keep their dtype under it.
                return _project([self], [(None, None)], (x == self.token)[..., None].to(y), frame, y)[0]
        return _project([self], [(None, None)], x.to(y.device), frame, y)[0]

    def projections(self, weight: Any, bias: Any, output: Tensor | None, binding: Binding | None) -> list[Projection]:
        """Describe this layer to the kernels: one projection, or three if it is fused."""
        adapters = children_of(children_of(self)["adapters"])
        if not self.fused:
            lora, kron = adapters["0"].terms(binding)
            return [Projection(weight, bias, lora, kron, output)]
        terms: Any = (adapters["0"].terms(binding), ([], []), adapters["1"].terms(binding))
        thirds = zip(_thirds(weight, 0), _thirds(bias, 0), terms, _thirds(output, -1), strict=True)
        return [Projection(weight, bias, lora, kron, output) for weight, bias, (lora, kron), output in thirds]


class GroupedLinear(nn.Linear):
    """A layer without adapters, such as a key, that shares its input with layers that have them."""

    owner: Owner
    group: "Group"
    place: int
    fine = fused = False

    def forward(self, x: Tensor) -> Tensor:
        y = _from_group(self, x, frame_of(self.owner))
        return F.linear(x, self.weight, self.bias) if y is None else y

    def projections(self, weight: Any, bias: Any, output: Tensor | None, binding: Binding | None) -> list[Projection]:
        return [Projection(weight, bias)]


class Group:
    """Layers that share an input, and so one call of the kernels. They hold it, and it keeps none of them alive."""

    def __init__(self, layers: Sequence[Any], owner: Owner) -> None:
        """`layers` are adapted ones, and after those any `nn.Linear`."""
        self.__setstate__(list(layers))
        for place, layer in enumerate(layers):
            if type(layer) is nn.Linear:
                layer.__class__ = GroupedLinear
            vars(layer).update(owner=owner, group=self, place=place)

    def __getstate__(self) -> list[Any]:
        return [layer for member in self.members if (layer := member()) is not None]

    def __setstate__(self, layers: list[Any]) -> None:
        self.members = [weakref.ref(layer) for layer in layers]

    def dissolve(self) -> None:
        for layer in self.__getstate__():
            del layer.place
            if isinstance(layer, GroupedLinear):
                del layer.owner, layer.group
                layer.__class__ = nn.Linear  # type: ignore[assignment]
            else:
                layer.group = None


def _from_group(layer: Any, x: Tensor, frame: Frame | None) -> Tensor | None:
    """The first of a group to be called computes for all. The others take their result if their input is the same."""
    if frame is not None and frame.disabled:
        return None
    if torch.compiler.is_compiling():  # The last of the group clears what the first wrote.
        return with_side_effects(_share, layer, x, frame)
    return _share(layer, x, frame)


def _share(layer: Any, x: Tensor, frame: Frame | None) -> Tensor | None:
    group, place = layer.group, layer.place
    if scope.ready is None or scope.ready[0] is not group:
        layers, linears = [], []
        for member in group.members:
            if (each := member()) is None:
                continue
            base = each if type(each) is GroupedLinear else children_of(each).get("base", each)
            if not is_hooked(each) and (linear := _weight_and_bias(base)) is not None:
                layers.append(each)
                linears.append(linear)
        places = [each.place for each in layers]
        if place not in places or type(layers[0]) is GroupedLinear:
            return None
        # Without ids to find, a group needs no frame. So it saves the same tensors when it is recomputed without one.
        if frame is None and any([each.fine for each in layers]):  # noqa: C419 (quicker)
            return None
        outputs = dict(zip(places, _project(layers, linears, x, frame), strict=True))
        scope.ready = group, x, _state_of(x), outputs
    _, source, state, outputs = scope.ready
    y = outputs.pop(place, None)
    if not outputs:
        scope.ready = None
    return y if x is source and state == _state_of(x) else None


def _state_of(x: Tensor) -> tuple[bool, int | None]:
    """Return what may change between two layers' calls, although they are given one tensor."""
    return torch.is_grad_enabled(), None if torch.compiler.is_compiling() else version_of(x)


def _project(
    layers: Sequence[Any], linears: Sequence[Any], x: Tensor, frame: Frame | None, output: Tensor | None = None
) -> list[Tensor]:
    """Return each layer's output. With `output`, that of the one layer's base, only add the terms."""
    fine = next((layer for layer in layers if layer.fine), None)
    binding = None if fine is None else _binding_for(fine, frame)
    turned = fine is not None and fine.time_major and x.ndim == 3
    if turned:
        x, output = x.transpose(0, 1), None if output is None else output.transpose(0, 1)
    flat = _as_samples(x, binding, fine, layers[0])
    if output is not None and flat is not x:
        output = output.reshape(*flat.shape[:-1], output.shape[-1])
    projections: list[Projection] = []
    for layer, (weight, bias) in zip(layers, linears, strict=True):
        projections += layer.projections(weight, bias, output, binding)
    cu_seqlens = None if binding is None else binding.cu_seqlens
    if binding is not None and binding.device != x.device:
        cu_seqlens = _move(projections, cu_seqlens, x.device)
    # A binding's ids and gate are our own, and each id is its sample's place among the gathered rows, or −1.
    ys = entry.project(Call(flat, projections, cu_seqlens), layers[0].owner.backend, trusted=True)
    if layers[0].fused:
        ys = [torch.cat(ys, dim=-1)]
    ys = ys if flat is x else [y.view(*x.shape[:-1], y.shape[-1]) for y in ys]
    return [y.transpose(0, 1).contiguous() for y in ys] if turned else ys


def _binding_for(layer: AdaptedLayer, frame: Frame | None) -> Binding:
    binding = None if frame is None else frame.binding if frame.bind is None else frame.bind()
    if binding is None:
        raise RuntimeError(
            f"ids did not reach {layer.name}. Call the M2AModel, or its backbone inside `with model.use_ids(...)`. "
            "If this is a recomputation, checkpoint with transformers or checkpoint_wrapper"
        )
    if layer.in_tower and binding.samples > 1 and not binding.even_images:
        raise ValueError(
            f"{layer.name} is given all of the batch's images at once, and cannot tell whose they are; "
            "give every sample the same number of images, or run one sample at a time"
        )
    return binding


def _as_samples(x: Tensor, binding: Binding | None, fine: Any, first: Any) -> Tensor:
    """Lay x out as the kernels count samples. Beams, choices and flattened tokens all follow their sample's first."""
    if binding is None:
        one_sample = children_of(children_of(first)["adapters"])["0"].coarse == "kron"
        return x if x.ndim in (2, 3) and not one_sample else x.reshape(1, -1, x.shape[-1])
    if binding.cu_seqlens is not None:
        return x.reshape(-1, x.shape[-1])
    samples, rows = binding.samples, x.shape[0]
    if binding.most_rows is not None and x.ndim == 3 and not torch.compiler.is_compiling():
        if rows < binding.most_rows.get(fine.name, 0):
            raise ValueError(
                "generate has dropped finished samples from the batch, so the rest cannot be matched to their ids; "
                "give all prompts of one call the same ids"
            )
        binding.most_rows[fine.name] = rows
    if rows == samples:
        return x if x.ndim <= 3 else x.flatten(1, -2)
    if samples > 1 and (
        not binding.repeats or rows % samples or (x.ndim > 2 and x.shape[:2] == (binding.length, samples))
    ):
        raise ValueError(
            f"{fine.name} got an input of shape {list(x.shape)}, whose rows are not those of the {samples} samples "
            "that have ids; leave it out of fine_targets, or give a row of ids for each sample"
        )
    return x.reshape(samples, -1, x.shape[-1])


def _move(projections: list[Projection], cu_seqlens: Tensor | None, device: torch.device) -> Tensor | None:
    """A model that is spread over several devices needs each layer's part of the binding on that layer's."""
    for projection in projections:
        terms: list[LoRA | Kron] = [*projection.lora, *projection.kron]
        for term in terms:
            for name in term.TENSORS:
                if (tensor := getattr(term, name)) is not None:
                    setattr(term, name, tensor.to(device))
    return None if cu_seqlens is None else cu_seqlens.to(device)


def is_plain(layer: nn.Module) -> bool:
    """Tell whether the kernels can compute all of a layer, as they must for it to share a call."""
    return not is_hooked(layer) and _weight_and_bias(children_of(layer).get("base", layer)) is not None


def _weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """Return them as `F.linear` takes them, or None if calling the layer does more than that."""
    own = parameters_of(layer)
    if type(layer) not in (nn.Linear, GroupedLinear, Conv1D) or is_hooked(layer):
        return None
    if type(own.get("weight")) is not nn.Parameter or "bias" not in own:
        return None
    return own["weight"].t() if type(layer) is Conv1D else own["weight"], own["bias"]


def _thirds(tensor: Tensor | None, dim: int) -> Sequence[Tensor | None]:
    return (None, None, None) if tensor is None else tensor.chunk(3, dim)
