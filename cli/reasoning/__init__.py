"""Why a pod waits, and what would let it run. Cards are judged by the extender's own code."""
