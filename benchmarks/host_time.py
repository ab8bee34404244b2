"""Host time of query, key and value, forward and backward, on the Triton path beside plain eager LoRA.

    python benchmarks/host_time.py

It needs no GPU. Launches go through Triton's real launcher to a stand-in driver that runs nothing, and the layers are
so narrow that PyTorch's operators, on both sides, take little but their overhead.

The driver's own time is left out on both sides: plain LoRA would pay it for each of its operators, and M2A for its
launches and six GEMMs. Finding the current device and stream is not timed either. Of M2A's time, what any autograd
function with this many gradients costs is about 40% of plain LoRA's, and Triton's launcher and the GEMMs another 30%.
"""

import sys
from pathlib import Path
from unittest import mock

import torch

from m2a.bench.rivals import plain_lora
from m2a.bench.timing import Turns, hardware
from m2a_kernels import Kron, LoRA, Projection, m2a_projections
from m2a_kernels.ranges import Guards

WIDTH, SIDE, RANK, SAMPLES, TOKENS, ROUNDS = 16, 4, 4, 4, 2, 200
RIVAL = "plain LoRA"


def steps():
    def trained(*shape):
        return torch.randn(shape, requires_grad=True)

    x, dys = trained(SAMPLES, TOKENS, WIDTH), [torch.randn(SAMPLES, TOKENS, WIDTH) for _ in range(3)]
    query, key, value = ((torch.randn(WIDTH, WIDTH), torch.randn(WIDTH)) for _ in range(3))
    shared, general = ([(trained(RANK, WIDTH), trained(WIDTH, RANK)) for _ in range(2)] for _ in range(2))
    krons = [[(trained(SIDE, SIDE), trained(SAMPLES, SIDE, SIDE)) for _ in range(2)] for _ in range(2)]
    slices = [[(c, trained(SAMPLES, 2, SIDE, SIDE)[:, 0].detach().requires_grad_()) for c, _ in own] for own in krons]
    ids, gate = [torch.arange(SAMPLES), torch.arange(SAMPLES)], torch.ones(SAMPLES)

    def rival():
        terms = [[LoRA(*shared[0], 2.0)], [], [LoRA(*shared[1], 2.0)]]
        return [plain_lora(x, *layer, lora) for layer, lora in zip((query, key, value), terms, strict=True)]

    def ours(gated, krons):
        def adapted(layer, index):
            lora = [LoRA(*shared[index], 2.0)]
            if gated:
                lora.append(LoRA(*general[index], 0.25, gate=gate))
            return Projection(
                *layer, lora, [Kron(c, d, own, 0.25) for (c, d), own in zip(krons[index], ids, strict=True)]
            )

        return m2a_projections(x, [adapted(query, 0), Projection(*key), adapted(value, 1)], backend="triton")

    def step(forward, pairs):
        leaves = [x, *(factor for pair in pairs for factor in pair)]
        return lambda: torch.autograd.grad(forward(), leaves, dys)

    return {
        RIVAL: step(rival, shared),
        "M2A: a LoRA and two attributes": step(lambda: ours(False, krons), [*shared, *krons[0], *krons[1]]),
        "M2A: a gated LoRA too, sliced rows": step(
            lambda: ours(True, slices), [*shared, *general, *slices[0], *slices[1]]
        ),
    }


def main():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.virtual_gpu.session import virtual_gpu

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # The kernels write nothing, so the library's GEMM adds to whatever memory held.
    cpu = torch.device("cpu")
    # The host reads and copies ids only where they are on the CPU. A GPU's are checked by a launch, which is counted.
    as_on_a_gpu = mock.patch.object(Guards, "check", lambda *_: None)
    with virtual_gpu(90, hook=None) as gpu, as_on_a_gpu:
        contenders = steps()
        times = Turns(contenders, cpu).run(ROUNDS)
        print(hardware(cpu)["cpu"])
        for name, step in contenders.items():
            before = gpu.driver.launches
            step()
            ms, launches = times[name]["ms"], gpu.driver.launches - before
            print(
                f"{name:36}{ms * 1000:6.0f} µs  {ms / times[RIVAL]['ms']:.2f}× the time  {launches:2} Triton launches"
            )


if __name__ == "__main__":
    main()
