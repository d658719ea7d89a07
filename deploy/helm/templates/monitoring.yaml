{{- if .Values.global.monitoring }}
{{- /* A pod is listed under those of the named ports that it has. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "vlmesh.name" . }}-metrics
  labels:
    {{- include "vlmesh.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "vlmesh.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: metrics, port: 9090, targetPort: metrics}
    - {name: encoder-metrics, port: 9091, targetPort: encoder-metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "vlmesh.name" . }}
  labels:
    {{- include "vlmesh.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "vlmesh.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  podTargetLabels: [app.kubernetes.io/component]
  endpoints:
    {{- range list "http" "metrics" "encoder-metrics" }}
    - {port: {{ . }}, path: /metrics, interval: {{ $.Values.serviceMonitor.interval }}}
    {{- end }}
{{- end }}
