"""Words that say nothing about a goal. Other languages' common words get little weight from IDF."""

from typing import Final

_GRAMMAR = """
a about above after again against all also am an and any are aren't as at be because been before being below between
both but by can can't cannot could did didn't do does doesn't doing don't down during each etc even ever every few for
from further get gets got had has have having he her here hers him his how however i i'm i've if in into is isn't it
its itself just let many may me might more most much must my no nor not now of off on once one only onto or other
others our ours out over own per same shall she should since so some such than that the their theirs them then there
these they this those though through thus to too under until up upon us use used using very via vs was wasn't we we're
were what when where whether which while who whom whose why will with within without won't would yet you you'll you're
your yours
aux das del della dem den der des di du ein eine el en est et für il ist la las le les los mit para por pour que sur und
una une von zu
"""

_WEB_PAGES = """
click com edu find home homepage htm html http https including includes info information net official org page pages php
site sites web website welcome www
"""

GRAMMAR_WORDS: Final = frozenset(_GRAMMAR.split())
STOP_WORDS: Final = GRAMMAR_WORDS | frozenset(_WEB_PAGES.split())
