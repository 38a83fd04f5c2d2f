"""Reading ptxas's report."""

from build_support.spills import Usage, find_slowdowns, parse_usages

SERIALIZED = (
    "ptxas info    : (C7511) Potential Performance Loss: wgmma.mma_async instructions are "
    "serialized due to insufficient register resources for the wgmma pipeline in the function 'f'"
)
REPORT = f"""\
ptxas info    : (C7519) warpgroup.arrive is injected in around line 248 by compiler
{SERIALIZED}
ptxas info    : 0 bytes gmem
ptxas info    : Compiling entry function '_Z6kernelPf' for 'sm_90a'
ptxas info    : Function properties for _Z6kernelPf
    88 bytes stack frame, 84 bytes spill stores, 80 bytes spill loads
ptxas info    : Used 32 registers, used 0 barriers, 88 bytes cumulative stack size
ptxas info    : Compile time = 5.250 ms
ptxas info    : Function properties for _Z6calleePf
    0 bytes stack frame, 4 bytes spill stores, 4 bytes spill loads
"""


def test_kernels_and_the_functions_they_call_are_both_read():
    assert parse_usages(REPORT) == [
        Usage("_Z6kernelPf", "sm_90a", "32", stack=88, spilled=164),
        Usage("_Z6calleePf", "-", "-", stack=0, spilled=8),
    ]


def test_serialized_wgmma_is_a_slowdown():
    assert find_slowdowns(REPORT) == [SERIALIZED]
