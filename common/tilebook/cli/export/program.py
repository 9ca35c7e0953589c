"""Lays out an exported file: its heading, the gathered code, and a function to call for each operator."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import torch

from tilebook.cli.export import trim, tunings
from tilebook.cli.export.bundle import Bundle
from tilebook.cli.export.text import Text
from tilebook.contract import catalog
from tilebook.contract.backward import Gradients, gradients_of
from tilebook.contract.loading import import_file
from tilebook.contract.operator import Backward, Operator, as_tuple
from tilebook.pytorch.registry import identifier
from tilebook.tiling import chip


def write(operators: Sequence[Operator], target: chip.Chip, with_backward: bool) -> tuple[str, int]:
    """The file's text, and how many tuned tilings it holds."""
    public = [identifier(operator.name) for operator in operators]
    bundle = Bundle(public, target)
    functions = [_function(bundle, op, backward_of(op) if with_backward else None) for op in operators]
    parts = [*sorted(bundle.imports), *(definition.text for definition in bundle.in_order()), *functions]
    source = trim.trim("\n".join(parts), public, bundle.rules)

    count, names = 0, [f"{operator.name}{suffix}" for operator in operators for suffix in ("", "_backward")]
    for name, rule in bundle.rules.items():
        text = Text(source)
        function = next((s for s in text.tree.body if isinstance(s, ast.FunctionDef) and s.name == name), None)
        with chip.using(target):
            if function and (tilings := tunings.stored_for(rule, function, names)):
                source, count = tunings.write_into(text, function, rule.dynamic, tilings), count + len(tilings)
    return _heading(operators, public) + _laid_out(Text(source)), count


def backward_of(operator: Operator) -> Gradients | None:
    has_kernels = isinstance(operator.backward, Backward) and catalog.kernel_file(operator.folder, backward=True)
    return gradients_of(operator) if has_kernels else None


def _heading(operators: Sequence[Operator], public: Sequence[str]) -> str:
    about = (
        inspect.getdoc(import_file(catalog.file_of(operators[0]) or operators[0].folder)) or f"{public[0]}, in PyPTO."
    )
    use = f"Call {' or '.join(public)} with tensors that are on the current NPU, in plain (ND) format."
    return '"""{}\n\n{}\n"""\n\n'.format(about.replace("\\", "\\\\").replace('"""', "'''"), use)


def _laid_out(text: Text) -> str:
    """Imports in their usual groups, and two empty lines around each function and class."""
    imports: dict[tuple[bool, bool, str], list[str]] = {}
    blocks: list[str] = []
    was_short = False
    for statement in text.tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            module = getattr(statement, "module", None) or statement.names[0].name
            key = (
                module.partition(".")[0] not in sys.stdlib_module_names,
                isinstance(statement, ast.ImportFrom),
                module,
            )
            imports.setdefault(key, []).extend(map(ast.unparse, statement.names))
            continue
        code = re.sub(r"\n{3,}", "\n\n", text.at(text.lines_of(statement)))
        code = re.sub(r"# EDIT: (.)", lambda found: f"# {found[1].upper()}", code)
        is_short = not isinstance(statement, ast.FunctionDef | ast.ClassDef)
        blocks.append(code if is_short and was_short else "\n" * (1 if is_short and not blocks else 2) + code)
        was_short = is_short
    groups: dict[bool, str] = {}
    for (is_other, is_from, module), names in sorted(imports.items()):
        line = f"{f'from {module} ' * is_from}import {', '.join(sorted(set(names)))}\n"
        groups[is_other] = groups.get(is_other, "") + line
    return "\n".join(groups.values()) + "".join(blocks)


def _function(bundle: Bundle, operator: Operator, gradients: Gradients | None) -> str:
    name, names = identifier(operator.name), operator.parameters
    case = operator.cases[0]
    samples = as_tuple(operator.infer(**operator.named(operator.arguments(case, case.dtypes[0]))))
    outputs = [_unlike(output.replace(" ", "_"), names) for output in operator.output_names(len(samples))]
    launch, spec = _launch(bundle, operator), operator.folder / "spec.py"
    infer = bundle.name_of(operator.infer, spec, "empty_outputs" if operator.infer.__name__ == "infer" else None)
    by_name = [
        f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else p.name for p in operator.signature.parameters.values()
    ]
    lines = [f"{_tuple(outputs, bare=True)} = " * bool(outputs) + _call(infer, by_name)]
    has_work = f"if {' or '.join(f'{written}.numel()' for written in (*outputs, *operator.changes))}:"
    run = [has_work, f"    {_call(launch, [*outputs, *names])}"]
    done = [f"return {', '.join(outputs)}"] * bool(outputs)
    plain = [p.replace(annotation=p.empty) for p in operator.signature.parameters.values()]
    signature = _call(f"def {name}", [str(inspect.Signature(plain))[1:-1]]) + ":"
    if gradients is None:
        return _block(signature, lines + run + done)

    declared = operator.backward
    assert isinstance(declared, Backward)
    kept = [f"kept_{index}" for index in range(gradients.keeping.kept if gradients.keeping else 0)]
    if gradients.keeping and declared.keeps:
        keeps = _call(bundle.name_of(declared.keeps, spec), [f"{argument}={argument}" for argument in names])
        keeping = _call(_launch(bundle, gradients.keeping), [*outputs, "*kept", *names])
        lines.append(f"kept = {keeps} if any(ctx.needs_input_grad) else ()")
        run = [has_work.replace("if ", "if kept and (").replace(":", "):"), f"    {keeping}", f"el{has_work}", run[1]]
    tensors = [argument for argument in names if "Tensor" in str(operator.signature.parameters[argument].annotation)]
    others = [argument for argument in names if argument not in tensors]
    saving = [_call("ctx.save_for_backward", [*tensors, *["*kept"] * bool(kept)])]
    saving += [f"ctx.options = {_tuple(others)}"] * bool(others)

    grads = [f"grad_{output}" for output in outputs]
    real = [grad for grad, sample in zip(grads, samples, strict=True) if sample.is_floating_point()]
    back = [f"{_tuple([*tensors, *['*kept'] * bool(kept)])} = ctx.saved_tensors"]
    back += [f"{_tuple(others)} = ctx.options"] * bool(others)
    empty: Any = declared.empty
    for argument in gradients.of:
        allocate = f"{argument}.new_empty({argument}.shape)"
        allocate = allocate if empty is Backward.empty else f"{bundle.name_of(empty, spec)}({argument})"
        back.append(f"grad_{argument} = {allocate} if ctx.needs_input_grad[{names.index(argument)}] else None")
    results = [f"grad_{argument}" for argument in gradients.of]
    backward_launch = _launch(bundle, gradients, f"launch_{name}_backward")
    back += [f"if {' or '.join(f'{grad}.numel()' for grad in real)}:"]
    back += [f"    {_call(backward_launch, [*results, *real, *['*kept'] * bool(kept), *names])}", "else:"]
    back += [f"    for grad in {_tuple(results)}:", "        if grad is not None:", "            grad.zero_()"]
    back += [_call("return ", [f"grad_{argument}" if argument in gradients.of else "None" for argument in names])]

    title = "".join(word.capitalize() for word in name.split("_")) + "Function"
    forward = _block(_call("def forward", ["ctx", *names]) + ":", lines + run + saving + done)
    backward = _block(f"def backward(ctx, {', '.join(grads)}):", back)
    once = f"@{torch.autograd.function.__name__}.once_differentiable"
    methods = f"@staticmethod\n{forward}\n@staticmethod\n{once}\n{backward}"
    return _block(f"class {title}(torch.autograd.Function):", [methods.rstrip()]) + _block(
        signature, [f"return {_call(f'{title}.apply', names)}"]
    )


def _launch(bundle: Bundle, operator: Operator, wanted: str | None = None) -> str:
    return bundle.name_of(catalog.entry_function(operator), catalog.file_of(operator) or operator.folder, wanted)


def _unlike(name: str, taken: Sequence[str]) -> str:
    return f"{name}_out" if name in taken or name in ("sum", "max", "min") else name


def _tuple(items: Sequence[str], bare: bool = False) -> str:
    return f"({items[0]},)" if len(items) == 1 and not bare else ", ".join(items)


def _call(function: str, arguments: Sequence[str]) -> str:
    listed = ", ".join(arguments)
    if len(function + listed) < 90:
        return function + listed if function == "return " and len(arguments) > 1 else f"{function}({listed})"
    return f"{function}(\n{textwrap.fill(listed, 100, initial_indent='        ', subsequent_indent='        ')}\n    )"


def _block(header: str, lines: Sequence[str]) -> str:
    return f"{header}\n{textwrap.indent(chr(10).join(lines), '    ')}\n"
