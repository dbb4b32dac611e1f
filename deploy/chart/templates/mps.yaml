{{- define "gpuslice.agentMpsMounts" -}}
- {name: mps, mountPath: /run/gpuslice/mps}
- {name: mps-shm, mountPath: /dev/shm}
{{- end }}

{{- define "gpuslice.agentMpsVolumes" -}}
- {name: mps, hostPath: {path: /run/gpuslice/mps, type: DirectoryOrCreate}}
- {name: mps-shm, hostPath: {path: /run/gpuslice/mps/shm, type: DirectoryOrCreate}}
{{- end }}
