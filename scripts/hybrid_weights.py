"""What recurrent layers and their neighbours need beyond family_weights.py, so that old tokens still matter."""

import math
from typing import Any

import torch
from family_weights import Tensors

# With steps of about 0.05, a state loses between 0.1% and 1% with each token.
SLOW_RATES, SLOW_STEP_BIAS = (0.02, 0.2), -3.5
# Its decay often underflows when a few tokens' are multiplied together.
FAST_RATE = 40.0
FAST_HEAD = 1


def adjust(model: Any) -> None:
    """Leaves a model without recurrent layers as it is."""
    for mixer in (module for module in model.modules() if hasattr(module, "A_log")):
        mixer.A_log.uniform_(*map(math.log, SLOW_RATES))
        mixer.dt_bias.normal_(SLOW_STEP_BIAS, 0.3)
        mixer.A_log[FAST_HEAD], mixer.dt_bias[FAST_HEAD] = math.log(FAST_RATE), -1.0
        # In Qwen3.5 this is the one norm that stores its gain whole.
        mixer.norm.weight.normal_(1, 0.2)
    for name, weight in model.state_dict().items():
        if name.endswith(("expert_bias", "e_score_correction_bias")):
            # It must change the choice for many tokens, and still leave each expert some.
            weight.normal_(0, 0.1)


def head_inputs(hidden: int) -> Tensors:
    """The tensors with which Qwen's multi-token head joins an embedding and a hidden state. Gains are less one."""
    norms = {f"mtp.pre_fc_norm_{part}.weight": 0.2 * torch.randn(hidden) for part in ("embedding", "hidden")}
    return norms | {"mtp.fc.weight": torch.randn(hidden, 2 * hidden) / (2 * hidden) ** 0.5}
