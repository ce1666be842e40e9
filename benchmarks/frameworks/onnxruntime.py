"""ONNX Runtime: its LSTM and GRU operators, with the weights as constants that it can prepack."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.frameworks import Job

VERSION = onnxruntime.__version__
# Where ONNX's gates (i, o, f, c̃ and z, r, h̃) stand in ours.
GATE_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}
STATE = {"LSTM": ["h", "c"], "GRU": ["h"]}


def sessions(case, parameters, inputs, outputs):
    """A session of the cell's one operator for each number of threads, by name."""
    order = GATE_ORDER[case.cell]
    W, U, b = (
        np.concatenate([np.split(parameters[name].T, len(order))[gate] for gate in order])
        for name in "WUb"
    )
    constants = {"W": W, "U": U, "b": np.concatenate([b, np.zeros_like(b)])}
    options = {"linear_before_reset": 1} if case.cell == "GRU" else {}
    operands = [inputs[0], *constants, "", *inputs[1:]]  # the blank is for the lengths
    node = helper.make_node(case.cell, operands, outputs, hidden_size=case.shape.hidden, **options)
    graph = helper.make_graph(
        [node],
        case.cell,
        *(
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names if name]
            for names in (inputs, outputs)
        ),
        [numpy_helper.from_array(array[None], name) for name, array in constants.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    for name, threads in (("1 thread", 1), ("2 threads", 2)):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        yield name, onnxruntime.InferenceSession(model.SerializeToString(), settings)


def forward(case, arrays):
    def job(session):
        def run():
            return session.run(["ys"], {"xs": arrays["xs"]})

        return Job(run, lambda: {"ys": run()[0][:, 0]})

    each = sessions(case, arrays["parameters"], ["xs"], ["ys"])
    return {name: job(session) for name, session in each}


def stream(case, arrays):
    inputs, outputs = ["x", *STATE[case.cell]], [f"new_{name}" for name in STATE[case.cell]]
    xs = list(arrays["xs"][:, None])
    zeros = [np.zeros((1, case.shape.batch, case.shape.hidden), np.float32)] * len(outputs)

    def job(session):
        def run():
            state = zeros
            for x in xs:
                state = session.run(outputs, dict(zip(inputs, (x, *state))))
            return state[0]

        return Job(run, lambda: {"y": run()[0]})

    each = sessions(case, arrays["parameters"], inputs, ["", *outputs])
    return {name: job(session) for name, session in each}
