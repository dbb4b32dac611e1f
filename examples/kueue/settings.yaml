# A cluster that reads only gpuslice's own resources and HAMi's.
apiVersion: gpuslice.io/v1
kind: Settings
dialects: [hami]
