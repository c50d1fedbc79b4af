NO_NETWORK = ["unshare", "--map-root-user", "--net"]
MARKUP = "</script><img src=x onerror=alert(1)>{{ 1 }}"
