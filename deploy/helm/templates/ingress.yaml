{{- with .Values.ingress }}
{{- if .enabled }}
{{- /* 90m is the most that a gateway can be set to take, so it is the gateway that refuses a body, and says why. */}}
{{- $nginx := dict "proxy-body-size" "90m" "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-read-timeout" "3600" }}
{{- $annotations := dict }}
{{- range $key, $value := $nginx }}
{{- $_ := set $annotations (printf "nginx.ingress.kubernetes.io/%s" $key) $value }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "vlmesh.name" $ }}
  labels:
    {{- include "vlmesh.labels" $ | nindent 4 }}
  annotations:
    {{- mergeOverwrite $annotations .annotations | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - secretName: {{ quote .tlsSecret }}
      {{- with .host }}
      hosts: [{{ quote . }}]
      {{- end }}
  {{- end }}
  rules:
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ include "vlmesh.name" $ }}, port: {name: http}}}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}
