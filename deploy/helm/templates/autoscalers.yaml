{{- range $name, $workload := include "vlmesh.workloads" . | fromYaml }}
{{- $own := get $.Values $workload.values }}
{{- if dig "autoscaling" "enabled" false $own }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "vlmesh.name" $ }}-{{ $name }}
  labels:
    {{- include "vlmesh.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "vlmesh.name" $ }}-{{ $name }}}
  minReplicas: {{ $own.replicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    {{- with $own.autoscaling.metrics }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $own.autoscaling.targetCPUUtilization }}}
    {{- end }}
{{- end }}
{{- end }}
