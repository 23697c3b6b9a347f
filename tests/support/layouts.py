"""One model in every layout, and a graph that chains its layers across the stages."""

import numpy as np

from support.artifacts import GeneratedModel

# Slot limits by card, for 3 layers of 12 experts, and the plan's options.
LAYOUTS = {
    "one card": ((None,), {}),
    "pair": ((18, 18), {"policy": "capacity-aware"}),
    "pair with misses": ((10, 9), {"policy": "capacity-aware"}),
    "all on the peer": ((0, None), {"policy": "capacity-aware"}),
    "three peers": ((12, 12, 12), {"layout": "peer"}),
    "three peers with misses": ((8, 8, 8), {"layout": "peer"}),
    "split": ((24, 12), {"layout": "split", "layer_split": (2,)}),
    "three stages": ((12, 5, 12), {"layout": "split", "layer_split": (1, 2)}),
}


def three_layers(folder):
    layers = [("Q4_K", "Q4_K", "Q6_K"), ("Q2_0", "Q4_0", "Q8_0"), ("Q4_K", "Q4_K", "Q6_K")]
    return GeneratedModel(folder, hidden=512, ffn=256, experts=12, top_k=3, layers=layers)


def artifact_of(generated, layout):
    slot_limits, options = LAYOUTS[layout]
    return generated.artifact(*slot_limits, **options)


class Chain:
    """Each layer's result is the next one's input."""

    def __init__(self, experts, tokens, dtype):
        def buffers(layer):
            wide, narrow = np.zeros((tokens, experts.hidden)), np.zeros((tokens, experts.top_k))
            pairs = (wide, dtype), (narrow, "int64"), (narrow, "float32")
            return [experts.buffer(values, kind, layer=layer) for values, kind in pairs]

        handoffs = {handoff.layer: (handoff, buffers(handoff.layer)) for handoff in experts.handoffs}
        self.inputs = current = buffers(0)
        with experts.capture() as self.graph:
            for layer in experts.layers:
                if layer in handoffs:
                    handoff, following = handoffs[layer]
                    for source, target in zip(current, following, strict=True):
                        handoff.send(source, target)
                    current = following
                experts.forward(layer, *current, out=current[0])
        self.result = current[0]

    def run(self, *arrays):
        for buffer, array in zip(self.inputs, arrays, strict=True):
            buffer.write(array)
        self.graph.replay()
        return self.result.read()
