"""The layers' operations, as the nodes of a stage's graph.

The graph is first written as a plain attention model with a growing state, which OpenVINO's own pass then turns
into paged attention. The paged operation's inputs change from release to release, so it is never built by hand.
After the pass every row is a batch entry of length 1.
"""

import functools

import numpy as np
import openvino as ov
import openvino.opset13 as op
from openvino._offline_transformations import paged_attention_transformation
from openvino.op.util import Variable, VariableInfo

from ....layers.decoder import Head, Stack
from ....layers.ops import Heads, Linear, Mlp, Norm
from ....models.layer_spec import Attention
from ....models.spec import DecoderSpec
from ...weights import StageWeights
from ..base import BackendConfig
from .constants import Constants, Node, ints


class Graph:
    def __init__(self, spec: DecoderSpec, weights: StageWeights, constants: Constants) -> None:
        self._weights = weights
        self._constants = constants
        self._parameters: list[Node] = []
        self._states: list[Node] = []
        self._vector = functools.cache(lambda *names: constants.vector(weights.read(*names)))
        self._hidden = self._parameter("inputs_embeds", [-1, -1, spec.hidden_size], np.float32)
        self._cos = self._parameter("cos", [-1, 1, 1, spec.head_dim], np.float32)
        self._sin = self._parameter("sin", [-1, 1, 1, spec.head_dim], np.float32)
        # The pass looks for these three by name. It removes the last two; the first is left unused.
        self._parameter("position_ids", [-1, -1], np.int64)
        self._beams = self._parameter("beam_idx", [-1], np.int32)
        self._mask = op.unsqueeze(op.convert(self._parameter("attention_mask", [-1, -1], np.int64), "f32"), ints(1, 2))

    def of_stage(self, config: BackendConfig) -> ov.Model:
        x = Stack.of(config.spec, config.layers)(self, self._hidden)
        outputs = [x]
        if config.has_head:
            head = Head.of(config.spec)
            rows = [op.gather(x, self._parameter(name, [-1], np.int32), 0) for name in ("logit_rows", "state_rows")]
            outputs = [head.logits(self, rows[0]), head.states(self, rows[1])]
        model = ov.Model([op.result(output) for output in outputs], self._states, self._parameters)
        paged_attention_transformation(model)
        return model

    def norm(self, x: Node, norm: Norm) -> Node:
        weight, eps = self._vector(f"{norm.module}.weight"), norm.spec.eps
        if norm.spec.kind == "layer":
            normed = op.mvn(x, ints(-1), True, eps, "inside_sqrt")
            return op.add(op.multiply(normed, weight), self._vector(f"{norm.module}.bias"))
        # Spelled as the plug-in expects, so that it becomes one operation.
        mean_square = op.reduce_mean(op.power(x, np.float32(2)), ints(-1), True)
        scale = op.divide(np.float32(1), op.sqrt(op.add(mean_square, np.float32(eps))))
        return op.multiply(weight, op.multiply(x, scale))

    def linear(self, x: Node, linear: Linear, norm: Norm | None = None, add_to: Node | None = None) -> Node:
        weights, biases = ([f"{module}.{kind}" for module in linear.modules] for kind in ("weight", "bias"))
        x = op.matmul(self.norm(x, norm) if norm else x, self._matrix(*weights), False, True)
        if biases[0] in self._weights:
            x = op.add(x, self._vector(*biases))
        return x if add_to is None else op.add(add_to, x)

    def mlp(self, x: Node, mlp: Mlp, norm: Norm | None = None, add_to: Node | None = None) -> Node:
        x, up = self.linear(x, mlp.up, norm), None
        if len(mlp.up.modules) == 2:
            x, up = op.split(x, -1, 2).outputs()
        x = (
            op.swish(x)
            if mlp.activation == "silu"
            else op.gelu(x, {"gelu": "erf", "gelu_tanh": "tanh"}[mlp.activation])
        )
        return self.linear(x if up is None else op.multiply(x, up), mlp.down, add_to=add_to)

    def attend(self, qkv: Node, heads: Heads) -> Node:
        spec = heads.spec
        parts = op.variadic_split(qkv, -1, ints(spec.query_size, spec.key_size, spec.key_size)).outputs()
        query, key, value = (op.reshape(part, ints(0, 0, -1, spec.head_dim), True) for part in parts)
        if heads.query_norm and heads.key_norm:
            query, key = self.norm(query, heads.query_norm), self.norm(key, heads.key_norm)
        query, key, value = (op.transpose(part, ints(0, 2, 1, 3)) for part in (query, key, value))
        keys = self._remember(self._rotate(key, spec), spec, f"key.{heads.layer}")
        values = self._remember(value, spec, f"value.{heads.layer}")
        attended = op.scaled_dot_product_attention(self._rotate(query, spec), keys, values, self._mask)
        return op.reshape(op.transpose(attended, ints(0, 2, 1, 3)), ints(0, 0, -1), True)

    def _parameter(self, name: str, shape: list[int], dtype: type) -> Node:
        parameter = op.parameter(shape, dtype, name=name)
        parameter.output(0).get_tensor().set_names({name})
        self._parameters.append(parameter)
        return parameter

    def _matrix(self, *names: str) -> Node:
        stored = self._weights.read_int8(*names)
        return self._constants.int8_matrix(stored) if stored else self._constants.matrix(self._weights.read(*names))

    def _rotate(self, x: Node, spec: Attention) -> Node:
        half = spec.head_dim // 2
        low = op.slice(x, ints(0), ints(half), ints(1), ints(3))
        high = op.slice(x, ints(half), ints(np.iinfo(np.int32).max), ints(1), ints(3))
        turned = op.concat([op.multiply(high, np.float32(-1)), low], -1)
        return op.add(op.multiply(x, self._cos), op.multiply(turned, self._sin))

    def _remember(self, new: Node, spec: Attention, name: str) -> Node:
        """Appends keys or values to a state, and repeats each KV head for the query heads that share it."""
        info = VariableInfo()
        info.variable_id, info.data_type = name, ov.Type.f32
        info.data_shape = ov.PartialShape([-1, spec.num_kv_heads, -1, spec.head_dim])
        variable = Variable(info)
        batch_size = op.gather(op.shape_of(self._hidden), ints(0), 0)
        initial = op.broadcast(np.float32(0), op.concat([batch_size, ints(spec.num_kv_heads, 0, spec.head_dim)], 0))
        state = op.concat([op.gather(op.read_value(initial, variable), self._beams, 0), new], 2)
        self._states.append(op.assign(state, variable))
        repeats = ints(1, 1, spec.num_heads // spec.num_kv_heads, 1, 1)
        repeated = op.broadcast(op.unsqueeze(state, ints(2)), repeats, broadcast_spec="BIDIRECTIONAL")
        return op.reshape(repeated, ints(0, spec.num_heads, -1, spec.head_dim), True)
