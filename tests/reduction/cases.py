from tests.reduction import norm_cases

CASES = [*norm_cases.CASES]
