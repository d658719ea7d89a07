{{- $cache := .Values.modelCache -}}
{{- $claim := printf "%s-%s-cache" (include "vlmesh.name" .) $cache.kind -}}
{{- $volume := printf "%s.%s" .Release.Namespace $claim -}}
{{- if eq $cache.kind "node" }}
{{- /* The "restricted" level leaves host paths to those who may create PersistentVolumes. Each node mounts its own. */}}
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $volume }}
  labels:
    {{- include "vlmesh.labels" . | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: {{ $cache.size }}}
  persistentVolumeReclaimPolicy: Retain
  claimRef: {namespace: {{ .Release.Namespace | quote }}, name: {{ $claim }}}
  hostPath: {path: {{ $cache.hostPath | quote }}, type: Directory}
{{- end }}
{{- if and (ne $cache.kind "pod") (not $cache.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $claim }}
  labels:
    {{- include "vlmesh.labels" . | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: {{ $cache.size }}}}
  {{- if eq $cache.kind "node" }}
  storageClassName: ""
  volumeName: {{ $volume }}
  {{- else if $cache.storageClass }}
  storageClassName: {{ $cache.storageClass | quote }}
  {{- end }}
{{- end }}
