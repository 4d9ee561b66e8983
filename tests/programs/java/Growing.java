package app;

import io.netty.buffer.ByteBuf;
import io.netty.buffer.PooledByteBufAllocator;
import java.io.ByteArrayOutputStream;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Executors;
import java.util.zip.GZIPOutputStream;

/** Has one bug, which its argument names, and runs until it is killed. */
public class Growing {
    static final List<Object> kept = new ArrayList<>();
    @SuppressWarnings("deprecation")
    static final PooledByteBufAllocator pool = new PooledByteBufAllocator(true, 1, 1, 8192, 7);

    static void forgetsToClose() throws Exception {
        GZIPOutputStream stream = new GZIPOutputStream(new ByteArrayOutputStream());
        stream.finish();
        kept.add(stream);
    }

    static void forgetsToRelease() {
        ByteBuf innocent = pool.directBuffer(256 << 10);
        innocent.release();
        kept.add(pool.directBuffer(64 << 10).writeZero(64 << 10));
    }

    static void forgetsToShutDown() {
        java.util.concurrent.ExecutorService executor = Executors.newFixedThreadPool(1);
        executor.submit(() -> {});
        kept.add(executor);
    }

    static void forgetsToRemove() {
        kept.add(new byte[100_000]);
    }

    public static void main(String[] arguments) throws Exception {
        for (int step = 0; ; step++, Thread.sleep(100)) {
            switch (arguments[0]) {
                case "gzip": forgetsToClose(); break;
                case "netty": forgetsToRelease(); break;
                case "threads": forgetsToShutDown(); break;
                default: forgetsToRemove();
            }
            if (step == 0) System.out.println("ready");
        }
    }
}
