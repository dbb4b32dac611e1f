"""What `gpuslice simulate` runs: traces and policy edits through the extender's own code."""
