"""Writes the function that users of an exported file call. It gives each gradient, or raises when that is asked for."""

import inspect
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from tilebook.cli.export.bundle import Bundle
from tilebook.contract import aliasing, catalog, layout
from tilebook.contract.backward import Gradients, gradients_of
from tilebook.contract.operator import Backward, Operator, as_tuple
from tilebook.errors import SetupError
from tilebook.pytorch.library import is_factory
from tilebook.pytorch.registry import identifier
from tilebook.tiling import chip


class Exported(NamedTuple):
    operator: Operator
    gradients: Gradients | None  # those that the file gives
    why_not: str  # it gives no others

    @property
    def refused(self) -> list[str]:
        """The arguments that could have a gradient, and get none."""
        operator, given = self.operator, self.gradients.of if self.gradients else ()
        example = operator.named(operator.arguments(operator.cases[0], operator.cases[0].dtypes[0]))
        could = [name for name in _tensors(operator) if getattr(example[name], "is_floating_point", lambda: True)()]
        return [name for name in could if name not in given]

    def __str__(self) -> str:
        name = identifier(self.operator.name)
        if is_factory(self.operator):
            return f"{name} has no gradient, like PyTorch's own factories."
        if not self.gradients:
            return f"{name} raises if it is asked for a gradient, as {self.why_not}."
        others = f" It raises if asked for that of {' or '.join(self.refused)}." if self.refused else ""
        return f"{name} gives the first derivatives for {', '.join(self.gradients.of)}.{others}"


def plan(operator: Operator, with_backward: bool) -> Exported:
    if operator.changes:
        return Exported(operator, None, "it writes in place")
    if not with_backward:
        return Exported(operator, None, "it was exported with --forward-only")
    if callable(operator.backward):
        try:
            Bundle((), chip.current()).name_of(operator.backward, operator.folder / layout.SPEC)
        except SetupError:
            return Exported(operator, None, "its spec's `backward` cannot leave tilebook")
    elif not (operator.backward and catalog.kernel_file(operator.folder, backward=True)):
        return Exported(operator, None, "it has no backward kernel")
    return Exported(operator, gradients_of(operator), "its backward kernel does not compute that")


class Writer:
    """Each method gives lines of code. ruff lays them out afterwards."""

    def __init__(self, bundle: Bundle, exported: Exported) -> None:
        self.bundle, (self.operator, self.gradients, self.why_not) = bundle, exported
        operator, case = self.operator, self.operator.cases[0]
        self.name, self.names, self.spec = identifier(operator.name), operator.parameters, operator.folder / layout.SPEC
        samples = as_tuple(operator.infer(**operator.named(operator.arguments(case, case.dtypes[0]))))
        self.outputs = [_unlike(identifier(output), self.names) for output in operator.output_names(len(samples))]
        self.grads = [f"grad_{output}" for output in self.outputs]
        self.real_grads = [grad for grad, out in zip(self.grads, samples, strict=True) if out.is_floating_point()]
        self.keeping = self.gradients and self.gradients.keeping
        self.kept = ["*kept"] * bool(self.keeping)

    def text(self) -> str:
        bare = [p.replace(annotation=p.empty) for p in self.operator.signature.parameters.values()]
        header = f"def {self.name}{inspect.Signature(bare)}:"
        done = [f"return {', '.join(self.outputs)}"] * bool(self.outputs)
        if self.operator.changes or is_factory(self.operator):
            return _block(header, self._forward() + done)
        tensors = _tensors(self.operator)
        saved = [*tensors, *self.kept, *self.outputs * callable(self.operator.backward)]
        options = [name for name in self.names if name not in tensors]
        saving, backward = [], [self._refusal("a gradient", self.why_not)]
        forward = self._forward()
        if self.gradients:
            saving = [_call("ctx.save_for_backward", saved), *[f"ctx.options = {_tuple(options)}"] * bool(options)]
            backward = [f"{_tuple(saved)} = ctx.saved_tensors", *[f"{_tuple(options)} = ctx.options"] * bool(options)]
            backward += self._backward(self.gradients)
        title = "".join(word.capitalize() for word in self.name.split("_")) + "Function"
        methods = [
            "@staticmethod",
            _block(f"{_call('def forward', ['ctx', *self.names])}:", forward + saving + done),
            "@staticmethod",
            _block(f"{_call('def backward', ['ctx', *self.grads])}:", backward),
        ]
        return _block(f"class {title}(torch.autograd.Function):", methods) + _block(
            header, [f"return {_call(f'{title}.apply', self.names)}"]
        )

    def _forward(self) -> list[str]:
        operator, names, outputs = self.operator, self.names, self.outputs
        launch = self._launch(operator)
        wanted = "empty_outputs" if operator.infer.__name__ == "infer" else None
        given = [f"{p.name}=" * (p.kind is p.KEYWORD_ONLY) + p.name for p in operator.signature.parameters.values()]
        lines = [
            f"{', '.join(outputs)} = " * bool(outputs)
            + _call(self.bundle.name_of(operator.infer, self.spec, wanted), given)
        ]
        if operator.changes:
            named, tensors = ", ".join(f"{name!r}: {name}" for name in names), _tuple(_tensors(operator))
            unaliased = self.bundle.name_of(aliasing.unaliased, self.spec)
            lines += [
                f"if torch.is_grad_enabled() and any(getattr(t, 'requires_grad', False) for t in {tensors}):",
                f"    {self._refusal('a gradient', self.why_not, ' Use torch.no_grad().')}",
                f"{_tuple(names)} = {unaliased}({{{named}}}, {list(operator.changes)})",
                f"torch.autograd.graph.increment_version([{', '.join(operator.changes)}])",
            ]
        has_work = " or ".join(f"{written}.numel()" for written in (*outputs, *operator.changes))
        run = [f"if {has_work}:", f"    {_call(launch, [*outputs, *names])}"]
        if not (self.keeping and isinstance(operator.backward, Backward) and operator.backward.keeps):
            return lines + run
        keeps = _call(self.bundle.name_of(operator.backward.keeps, self.spec), [f"{name}={name}" for name in names])
        return [
            *lines,
            f"kept = {keeps} if any(ctx.needs_input_grad) else ()",
            f"if kept and ({has_work}):",
            f"    {_call(self._launch(self.keeping), [*outputs, '*kept', *names])}",
            f"el{run[0]}",
            run[1],
        ]

    def _backward(self, gradients: Gradients) -> list[str]:
        names, declared = self.names, self.operator.backward
        if callable(declared):
            formula = self.bundle.name_of(declared, self.spec, f"{self.name}_backward")
            return [f"return {_call(formula, [*self.grads, *self.outputs, *names])}"]
        assert declared
        asked = {name: f"ctx.needs_input_grad[{names.index(name)}]" for name in _tensors(self.operator)}
        lines = [
            "if torch.is_grad_enabled():",
            f"    {self._refusal('a second derivative', 'its backward is a kernel', ' Drop create_graph.')}",
        ]
        if others := Exported(self.operator, gradients, "").refused:
            lines.append(f"if {' or '.join(asked[name] for name in others)}:")
            lines.append(f"    {self._refusal('a gradient for ' + ' or '.join(others), self.why_not)}")
        for name in gradients.of:
            is_usual = declared.empty is Backward.empty
            empty = (
                f"{name}.new_empty({name}.shape)"
                if is_usual
                else f"{self.bundle.name_of(declared.empty, self.spec)}({name})"
            )
            lines.append(f"grad_{name} = {empty} if ctx.needs_input_grad[{names.index(name)}] else None")
        results = [f"grad_{name}" for name in gradients.of]
        launch = self._launch(gradients, f"launch_{self.name}_backward")
        return [
            *lines,
            f"if {' or '.join(f'{grad}.numel()' for grad in self.real_grads)}:",
            f"    {_call(launch, [*results, *self.real_grads, *self.kept, *names])}",
            "else:",
            f"    for grad in {_tuple(results)}:",
            "        if grad is not None:",
            "            grad.zero_()",
            f"return {', '.join(f'grad_{name}' if name in gradients.of else 'None' for name in names)}",
        ]

    def _refusal(self, what: str, why: str, advice: str = "") -> str:
        return f"raise NotImplementedError({f'{self.name} cannot give {what}, as {why}.{advice}'!r})"

    def _launch(self, operator: Operator, wanted: str | None = None) -> str:
        file = catalog.file_of(operator) or operator.folder
        return self.bundle.name_of(catalog.entry_function(operator), file, wanted)


def _tensors(operator: Operator) -> list[str]:
    return [name for name, parameter in operator.signature.parameters.items() if "Tensor" in str(parameter.annotation)]


def _unlike(name: str, taken: Sequence[str]) -> str:
    return f"{name}_out" if name in taken or name in ("sum", "max", "min") else name


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _call(function: str, arguments: Sequence[str]) -> str:
    return f"{function}({', '.join(arguments)})"


def _block(header: str, lines: Sequence[str]) -> str:
    return f"{header}\n{textwrap.indent(chr(10).join(lines), '    ')}\n"
