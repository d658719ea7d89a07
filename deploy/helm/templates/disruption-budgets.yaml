{{- if .Values.disruptionBudgets }}
{{- /* One budget covers all stages, since each loss recomputes every sequence. */}}
{{- $groups := dict }}
{{- range $name, $workload := include "vlmesh.workloads" . | fromYaml }}
{{- $_ := set $groups $workload.image (append (get $groups $workload.image | default list) $name) }}
{{- end }}
{{- range $group, $names := $groups }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "vlmesh.name" $ }}-{{ $group }}
  labels:
    {{- include "vlmesh.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    {{- include "vlmesh.pods" (prepend $names $) | nindent 4 }}
{{- end }}
{{- end }}
