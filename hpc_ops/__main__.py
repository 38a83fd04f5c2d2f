import sys

from hpc_ops.cli import main

sys.exit(main())
