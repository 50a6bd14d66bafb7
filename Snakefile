"""The rules come from the installed maskmill. Add rules of your own below."""

from maskmill.workflow import RULES


include: RULES
