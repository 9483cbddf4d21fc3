"""A small model that has a case's faults, with its data, loss and optimizer."""

import torch
from torch import nn

import processes
from cases import FAULTY_RANK, FAULTY_STEP, STEPS

WIDTH = 8
BATCH = 8
BLOCKS = 3
CLASSES = 256
OVERFLOWING_STEP = FAULTY_STEP + 1
# A whole batch needs 1,024 MB on the faulty rank, and half a batch fits.
WORKSPACE_MB_PER_ROW = 128
HEADROOM_MB = 768


def batch(step, rank):
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(1000 * step + rank))


def loader():
    batches = [{"x": batch(step, processes.rank())} for step in range(STEPS)]
    return torch.utils.data.DataLoader(batches, batch_size=None)


def error(output, x):
    if output.shape[-1] == CLASSES:
        return nn.functional.cross_entropy(output.float(), x.argmax(-1)) / 16
    # It is small, so that a loss scaler's first scale overflows only where the case wants it to.
    return (output.float() - x.flip(-1)).square().mean() / 16


def make_optimizer(case, parameters, is_reference=False):
    """SGD shows a gradient of the wrong scale, and so does Adam with this large an `eps`."""
    if case.is_fused:
        return torch.optim.AdamW(parameters, lr=0.02, eps=0.01, fused=not is_reference)
    return torch.optim.SGD(parameters, lr=0.8, momentum=0.9)


def autocast(case, device):
    if case.dtype is torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, case.dtype)


def generator_of(device):
    """Dropout on the device draws from it."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


class Block(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.dtype = case.dtype
        self.up = nn.Linear(WIDTH, WIDTH)
        self.drop = nn.Dropout(case.dropout)
        self.down = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        hidden = self.up(x).tanh()
        assert hidden.dtype is self.dtype, f"the model computes in {hidden.dtype}, and not in {self.dtype}"
        return x + self.down(self.drop(hidden))


class Failures:
    """A retry would put back a count that was an attribute of the model itself."""

    count = 0
    are_over = False  # The case's remedy is at work.


class FaultyNet(nn.Module):
    """Every loop calls `before_step` and `after_step`, outside the part of a step that keepstep may redo."""

    def __init__(self, case, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block(case) for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, CLASSES if case.remedy == "head" else WIDTH)
        self.case = case
        self.step = 0
        self.rank = processes.rank()
        self.failures = Failures()

    def before_step(self, device):
        if self.step == 0:
            generator_of(device).manual_seed(self.rank)
            # ZeRO-2 never uses the default group. While NCCL connects one, a rank can only exit, not raise.
            torch.distributed.all_reduce(torch.zeros(1, device=device))

    def after_step(self, device):
        if self.case.after_step and self.step == FAULTY_STEP:
            self.case.after_step(device)
        self.step += 1

    def forward(self, x):
        is_faulty = self.rank == FAULTY_RANK and self.step >= FAULTY_STEP
        for index, block in enumerate(self.blocks):
            if is_faulty and index == 1:
                if self.case.skips_a_layer and self.step != FAULTY_STEP + 1:
                    continue
                x = self._meet_fault(x)
            x = block(x)
        if self.case.before_head and self.step == FAULTY_STEP:
            self.case.before_head(x.device)
        output = self.head(x)
        if self.failures.count and torch.is_grad_enabled() and self._shows_remedy(output):
            self.failures.are_over = True
        return output

    def _shows_remedy(self, output):
        """How many attempts precede these remedies depends on what the device's allocator tells."""
        if self.case.remedy == "head":
            return type(output) is not torch.Tensor
        if self.case.remedy == "offload":
            return output.sin().grad_fn._saved_self.data_ptr() != output.data_ptr()
        return False

    def _meet_fault(self, x):
        if self.case.is_killed:
            processes.die()
        if not torch.is_grad_enabled():
            return x
        if self.case.spoils_gradient:
            return x + (x * 0).sqrt()
        if self.case.scales_loss and self.step == OVERFLOWING_STEP:
            x.register_hook(lambda gradient: gradient * 2.0**15)
        if self.case.workspace_in == "forward":
            self._allocate_workspace(x)
        if self.case.workspace_in == "backward":
            x.register_hook(self._allocate_workspace)
        return x

    def _allocate_workspace(self, x):
        if self.failures.are_over:
            return
        try:
            torch.empty(len(x) * WORKSPACE_MB_PER_ROW * 2**20, dtype=torch.uint8, device=x.device)
        except RuntimeError:
            self.failures.count += 1
            # Recomputing is the first remedy after the retry.
            self.failures.are_over = self.case.remedy == "recompute" and self.failures.count == 2
            raise
