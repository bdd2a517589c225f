import sys

from moe_cpu.cli import main

sys.exit(main())
