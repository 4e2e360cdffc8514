"""An ONNX graph whose products with weights run in int8. The code that a user pastes is cut from this file."""

import importlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy

from kernelscope.plans.runtimes import on_onnxruntime

# A product with a smaller weight gains less than it costs to convert its input.
MIN_WEIGHT_ELEMENTS = 4096


def products_in(model: Any) -> list[tuple[Any, Any]]:
    """The nodes that multiply by a constant matrix, each with that matrix."""
    onnx = importlib.import_module("onnx")
    constants = {each.name: each for each in model.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
    found = []
    for node in model.graph.node:
        options = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        is_linear = node.op_type == "Gemm" and options == {"alpha": 1, "beta": 1, "transB": 1}
        if (node.op_type == "MatMul" or is_linear) and node.input[1] in constants:
            weight = onnx.numpy_helper.to_array(constants[node.input[1]])
            if weight.ndim == 2 and weight.dtype == numpy.float32 and weight.size >= MIN_WEIGHT_ELEMENTS:
                found.append((node, weight.T if is_linear else weight))
    return found


def rounded_weight(weight: Any) -> tuple[Any, Any]:
    """Its integers, and the scale of each column."""
    scales = numpy.maximum(numpy.abs(weight).max(0), numpy.finfo(numpy.float32).tiny) / numpy.float32(127)
    return numpy.round(weight / scales).astype(numpy.int8), scales


def in_int8(graph: bytes, kept: Collection[int]) -> bytes:
    """The products with the numbers in `kept` stay in float32."""
    onnx = importlib.import_module("onnx")
    model = onnx.load_from_string(graph)
    for number, (node, weight) in enumerate(products_in(model)):
        if number not in kept:
            names, (values, _, *bias) = [f"int8_weight_{number}", f"int8_scales_{number}"], node.input
            model.graph.initializer.extend(map(onnx.numpy_helper.from_array, rounded_weight(weight), names))
            inputs = [values, *names, *(["", *bias] if bias else [])]
            node.CopyFrom(onnx.helper.make_node("DynamicQuantizeMatMul", inputs, node.output, domain="com.microsoft"))
    used = {name for node in model.graph.node for name in node.input} | {each.name for each in model.graph.output}
    for entries, is_needed in (
        (model.graph.initializer, lambda each: each.name in used),
        (model.graph.node, lambda each: each.op_type != "Constant" or each.output[0] in used),
    ):
        for index in reversed([index for index, each in enumerate(entries) if not is_needed(each)]):
            del entries[index]
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return bytes(model.SerializeToString())


def most_harmed_first(graph: bytes, arrays: Sequence[Any]) -> list[int]:
    """The numbers of its products, by the relative error that int8 gives each on these inputs."""
    onnx = importlib.import_module("onnx")
    model = onnx.load_from_string(graph)
    products, errors = products_in(model), list[float]()
    names = list(dict.fromkeys(node.input[0] for node, _ in products))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    inputs = dict(zip(names[::-1], on_onnxruntime(model.SerializeToString(), 1)(arrays)[::-1], strict=False))
    for node, weight in products:
        values, (integers, scales) = inputs[node.input[0]], rounded_weight(weight)
        step = (max(values.max(), 0) - min(values.min(), 0)) / 255 or 1
        exact, rounded = values @ weight, (numpy.round(values / step) * step) @ (integers * scales)
        errors.append(float(numpy.linalg.norm(rounded - exact) / (numpy.linalg.norm(exact) or 1)))
    return sorted(range(len(errors)), key=lambda number: -errors[number])
