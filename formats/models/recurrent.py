"""How many numbers a recurrent layer carries from one token to the next."""


def ssm_state_values(inner: int, state: int, groups: int, kernel: int) -> int:
    """Mamba's state, and the last inputs of its convolution.

    A gated delta net has the same shapes: its values are `inner`, and its key heads `groups` of `state`.
    """
    return inner * state + max(kernel - 1, 0) * (inner + 2 * groups * state)


def delta_state_values(heads: int, head_values: int, kernel: int) -> int:
    """Linear attention with a square state for each head, such as Kimi's and MiniMax's."""
    return ssm_state_values(heads * head_values, head_values, heads, kernel)
