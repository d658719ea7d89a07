{{- if .Values.redis.bundled }}
{{- /* It needs no disk: the leader fills an empty Redis again. Two at once would give out two leases. */}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "vlmesh.name" . }}-redis
  labels:
    {{- include "vlmesh.labels" . | nindent 4 }}
    app.kubernetes.io/component: redis
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "vlmesh.selector" . | nindent 6 }}
      app.kubernetes.io/component: redis
  template:
    metadata:
      labels:
        {{- include "vlmesh.selector" . | nindent 8 }}
        app.kubernetes.io/component: redis
        {{- with .Values.redis.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.redis.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "vlmesh.podBasics" (list . .Values.redis) | nindent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          command: [redis-server, --save, "", --requirepass, $(REDIS_PASSWORD)]
          {{- include "vlmesh.containerBasics" . | nindent 10 }}
          env:
            {{- include "vlmesh.secretVariable" (list . "redisPassword" "REDIS_PASSWORD" "redis-password") | nindent 12 }}
            {{- with .Values.redis.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: redis, containerPort: 6379}
          startupProbe: {tcpSocket: {port: redis}, periodSeconds: 2, failureThreshold: 30}
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 5}
          livenessProbe: {tcpSocket: {port: redis}, periodSeconds: 15}
          {{- with pick .Values.redis "resources" "volumeMounts" }}
          {{- toYaml . | nindent 10 }}
          {{- end }}
      {{- with pick .Values.redis "volumes" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
{{- end }}
