"""The page of `gpuslice ui`: its server, and in static/ what the browser runs."""
